"""SGLang's KV pool, in memory that the system hands over only as it is used."""

import math

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from sglang_spec.cpu.machine import lazy_zeros


class CpuKvPool(MHATokenToKVPool):
    def _create_buffers_normal(self) -> None:
        def buffers(shape: tuple[int, ...]) -> list[torch.Tensor]:
            size = self.layer_num * math.prod(shape) * self.store_dtype.itemsize
            return list(lazy_zeros(size).view(self.store_dtype).view(self.layer_num, *shape))

        self.k_buffer, self.v_buffer = map(buffers, self._kv_buffer_shapes())

    def _init_kv_copy_and_warmup(self) -> None:
        """KV is moved by plain indexing here, which needs no preparation."""
