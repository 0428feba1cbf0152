"""Says what to change when another server has taken this one's GPU memory.

SGLang gives its KV pool all but a share of the memory that is free when it starts. So the first
of two servers leaves no room for the second, and SGLang's own advice is then to take more.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_device, get_server_args

from sglang_spec.config.declare import ConfigError

_GIB = 2**30
_LEAST_FREE = 0.5  # of the GPU. With less, the share that SGLang leaves is too small to work in.
_SHARED = 0.1  # of the GPU, beyond this server's tensors: more than CUDA itself takes for it
_SYMPTOMS = ("out of memory", "no GPU memory", "Not enough memory")


def _advice(taken: float, total: float) -> ConfigError:
    return ConfigError(
        f"Other processes hold about {taken / _GIB:.0f} of the {total / _GIB:.0f} GiB of GPU "
        f"{get_device().gpu_id}, which leaves this server too little. Move it to a free GPU with "
        "--base-gpu-id. To share a GPU, start both servers with --max-total-tokens, so that their "
        "weights and KV pools together leave a third of it free."
    )


def require_room(original: Callable[..., float], *, device: str, **kwargs: Any) -> float:
    """Before a weight is read. An operator who has sized the pool is taken to know."""
    free_gib, args = original(device=device, **kwargs), get_server_args()
    if device == "cuda" and args.max_total_tokens is None and args.mem_fraction_static is None:
        total = torch.cuda.mem_get_info(get_device().gpu_id)[1]
        if free_gib * _GIB < _LEAST_FREE * total:
            raise _advice(total - free_gib * _GIB, total)
    return free_gib


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Around a launch. SGLang passes such errors on as text, under several types."""
    try:
        yield
    except Exception as error:
        if get_device().device == "cuda" and any(words in str(error) for words in _SYMPTOMS):
            free, total = torch.cuda.mem_get_info(gpu := get_device().gpu_id)
            if (taken := total - free - torch.cuda.memory_reserved(gpu)) > _SHARED * total:
                raise _advice(taken, total) from error
        raise
