"""A model's step times and room for KV on a GPU, from the makers' public figures."""

from typing import NamedTuple

import numpy as np

from sglang_spec.policy.cost import FORMAT_VERSION, Profile
from sglang_spec.policy.estimate.architecture import Architecture

# What kernels reach of a GPU's bandwidth and arithmetic, and what weights and KV get of its memory.
BANDWIDTH_SHARE, FLOPS_SHARE, MEMORY_SHARE = 0.8, 0.6, 0.88
LAYER_S = 40e-6  # a layer's small kernels take so long, whatever their size
ALL_REDUCE_S = 10e-6  # the latency of one


class Gpu(NamedTuple):
    memory_gib: int
    tb_per_s: float
    tflops: int  # dense, in BF16
    has_fp8: bool
    link_gb_per_s: int  # to its neighbours, in one direction


GPUS = {
    "A100": Gpu(80, 2.04, 312, False, 300),
    "B200": Gpu(180, 7.7, 2250, True, 900),
    "H20": Gpu(96, 4.0, 148, True, 450),
    "H100": Gpu(80, 3.35, 989, True, 450),
    "H200": Gpu(141, 4.8, 989, True, 450),
    "L4": Gpu(24, 0.3, 121, True, 32),
    "L40S": Gpu(48, 0.864, 362, True, 32),
    "MI300X": Gpu(192, 5.3, 1307, True, 448),
}


def step_times(model: Architecture, gpu: Gpu, tp_size: int, key: dict[str, str]) -> Profile:
    """A step reads the weights or multiplies by them, whichever takes longer, and reads the KV."""
    rows = np.unique(np.geomspace(1, 2**16, 129).round().astype(int))
    bytes_per_s = BANDWIDTH_SHARE * gpu.tb_per_s * 1e12 * tp_size
    flops = FLOPS_SHARE * gpu.tflops * 1e12 * tp_size * (2 if model.is_fp8 and gpu.has_fp8 else 1)
    # Each row chooses experts of its own, so a few more rows read many more weights.
    read = [model.weight_bytes(1 - (1 - model.routed_share) ** n) for n in rows.tolist()]
    operations = 2 * rows * (model.head + model.dense + model.routed_share * model.experts)
    seconds = model.layers * LAYER_S + np.maximum(np.array(read) / bytes_per_s, operations / flops)
    if tp_size > 1:  # two all-reduces a layer, in each of which a row goes twice round the ring
        sent = 2 * rows * 2 * model.hidden_size * (1 - 1 / tp_size)
        seconds += 2 * model.layers * (ALL_REDUCE_S + sent / (gpu.link_gb_per_s * 1e9))
    key_s = _kv_bytes(model, tp_size) / bytes_per_s
    return Profile(FORMAT_VERSION, key, rows.tolist(), seconds.tolist(), 0.0, key_s, 0.0)


def kv_tokens(models: list[Architecture], gpu: Gpu, tp_size: int) -> int:
    """That the GPUs hold beside those models' weights, if each model has KV for each token."""
    weights = sum(model.weight_bytes() + 2 * model.embedding for model in models)
    free = MEMORY_SHARE * gpu.memory_gib * 2**30 * tp_size - weights
    return max(0, int(free / max(1, sum(_kv_bytes(model, tp_size) for model in models))))


def _kv_bytes(model: Architecture, tp_size: int) -> float:
    """On all GPUs together. If there are fewer heads than GPUs, each has a copy of one."""
    return model.kv_bytes * max(model.kv_heads, tp_size)
