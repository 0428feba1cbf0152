"""What must be known of each release before SGLang is imported."""

from typing import NamedTuple

from sglang_spec.srt import version

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_SIZING = "mem_cache.allocation_sizing"


class Release(NamedTuple):
    module: str  # of this package. A hook that stands in it is for this release alone.
    # From where `srt/patches.py` has it, under `sglang.srt`. None if the patch is not needed.
    moved: dict[str, str | None]
    workers_check_keys: bool  # with --tokenizer-worker-num


RELEASES = {
    "0.5.23": Release("v0_5", {}, workers_check_keys=False),
    "1.0.1": Release(
        "v1_0",
        {
            f"{_RESULTS}._resolve_spec_v2_tokens": f"{_RESULTS}._settle_spec_v2_verify",
            f"{_SIZING}.get_alloc_reserve_per_decode": f"{_SIZING}.get_decode_ahead",
            "utils.common.get_free_cpu_memory": "utils.device.get_free_cpu_memory",
            "utils.common.is_shm_available": "utils.device.is_shm_available",
            "managers.multi_tokenizer_mixin.TokenizerWorker._dispatch_to_scheduler": None,
            "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
            ".get_spec_info": None,
            "sampling.watermarking.core.redact_watermark_secrets": None,
        },
        workers_check_keys=True,
    ),
}


def release_of(name: str | None = None) -> Release:
    """By default the installed one.

    One that we do not support is taken for the newest, so that the checks say what it lacks.
    """
    return RELEASES.get(name or version.release(), RELEASES["1.0.1"])
