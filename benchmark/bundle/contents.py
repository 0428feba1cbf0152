"""Which packages and files travel."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
ON_THE_MACHINE = {"torch", "triton", "transformers", "grpcio", "numba", "numpy"}
# What they require comes to gigabytes, so they travel alone.
ENGINES = ("sglang", "flashinfer-python")
# Of those requirements, the ones that serving a dense Qwen3 imports. They bring their own.
LIBRARIES = (
    *("aiohttp", "apache-tvm-ffi", "compressed-tensors", "cryptography", "einops", "fastapi"),
    *(
        "dill",
        "gguf",
        "jsonschema",
        "msgspec",
        "ninja",
        "nvidia-ml-py",
        "openai",
        "orjson",
        "partial-json-parser",
    ),
    *("pillow", "prometheus-client", "psutil", "pybase64", "pytest", "python-multipart", "pyzmq"),
    *("requests", "rich", "setproctitle", "tabulate", "uvicorn", "uvloop", "xgrammar", "xxhash"),
)
_UNUSED = re.compile(
    r"""(.*/)?__pycache__/
    | sglang/(multimodal_gen|test)/
    | sglang/.*\.so$  # built for one PyTorch, and SGLang falls back on Python
    | flashinfer/data/csrc/.*/  # attention, norms and sampling are at the top
    | flashinfer/(?!data/).*\.cuh?$
    | flashinfer/data/(cutlass|cccl)/(examples|python|test)/
    """,
    re.VERBOSE,
)
Files = Iterator[tuple[Path, str]]  # each with its name in the archive


def required_by(names: Iterable[str], python: str) -> list[metadata.Distribution]:
    """These and all that they require on that Python, but for what the machine has."""
    found, waiting = {}, list(names)
    environment = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and name not in ON_THE_MACHINE:
            found[name] = metadata.distribution(name)
            needs = map(Requirement, found[name].requires or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate(environment)]
    return [found[name] for name in sorted(found)]


def runs_on(package: metadata.Distribution, python: str) -> bool:
    version = tuple(map(int, python.split(".")))
    usable = {*tags.cpython_tags(version), *tags.compatible_tags(version)}
    built_for = re.findall(r"^Tag: (\S+)", package.read_text("WHEEL"), re.MULTILINE)
    return any(usable & tags.parse_tag(tag) for tag in built_for)


def files_of(package: metadata.Distribution) -> Files:
    for file in package.files:
        path = Path(file.locate()).resolve()
        if file.parts[-2:] == ("bin", "ninja"):  # other commands name this machine's Python
            yield path, "bin/ninja"
        elif file.parts[0] != ".." and not _UNUSED.match(str(file)) and path.is_file():
            yield path, f"packages/{file}"


def project_files() -> Files:
    """The working tree, with the CPU kernels that were built in it and the entry points."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--"]
    listing += ["python", "test", "benchmark/bundle", "benchmark/paced", "pyproject.toml"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    yield from ((ROOT / name, name) for name in names if (ROOT / name).is_file())
    # ctypes loads these, so any Python will do, under a name that any Python finds.
    for path in ROOT.glob("python/sglang_spec/cpu/_kernels_*.so"):
        yield path, f"python/sglang_spec/cpu/{path.name.partition('.')[0]}.so"
    ours = files_of(metadata.distribution("sglang-spec"))
    yield from ((path, name) for path, name in ours if ".dist-info/" in name)
