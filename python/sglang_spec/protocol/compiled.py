"""Compiles loops over arrays with Numba, before they serve.

Indices are always checked. A mistake of ours then raises, which costs the drafts at hand, where it
would otherwise write over a server's memory. Numba cannot read `:=`.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import numba
import numpy as np
from numpy.typing import DTypeLike

from sglang_spec.config.folders import user_cache
from sglang_spec.protocol.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # an item of an array that has named fields
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_uncompiled: list[Any] = []


def array_of(item: DTypeLike, dimensions: int = 1, *, is_read_only: bool = False) -> Any:
    """The type of a contiguous array, to annotate an argument with."""
    kind = numba.from_dtype(np.dtype(item))
    return numba.types.Array(kind, dimensions, "C", readonly=is_read_only)


def record(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


Bools = Annotated[Array, array_of(np.bool_)]
Ints = Annotated[Array, array_of(np.int64)]
IntTable = Annotated[Array, array_of(np.int64, 2)]
Floats = Annotated[Array, array_of(np.float64)]
FloatTable = Annotated[Array, array_of(np.float64, 2)]


@functools.cache
def _cache_folder() -> str:
    """Empty if there is none to write in. Numba alone would miss a change to a callee."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if b"protocol.compiled" in (source := path.read_bytes()) or path.parent.name == "protocol":
            digest.update(source)
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache())
    folder /= f"compiled-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return ""
    return str(folder)


def inner(function: Function) -> Function:
    """For a function that only compiled ones call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(boundscheck=True, error_model="numpy", **options)(function))


def compiled(function: Function) -> Function:
    """For a function that Python calls. Its arguments' annotations are all that it will take."""
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, _cache_folder()
    options = {"cache": bool(config.CACHE_DIR), "no_cfunc_wrapper": True}
    _uncompiled.append(numba.njit(boundscheck=True, error_model="numpy", **options)(function))
    config.CACHE_DIR = usual
    return cast(Function, _uncompiled[-1])


def compile_all() -> None:
    """All that has been imported, so that no request waits for the compiler."""
    while _uncompiled:
        dispatcher = _uncompiled.pop(0)
        hints = get_type_hints(dispatcher.py_func, include_extras=True)
        kinds = (hint for name, hint in hints.items() if name != "return")
        dispatcher.compile(tuple(_SCALARS.get(kind) or get_args(kind)[1] for kind in kinds))
        dispatcher.disable_compile()
