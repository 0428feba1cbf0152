"""What must be known of each release before SGLang is imported."""

from typing import NamedTuple

from sglang_spec.srt.releases import version

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_CHECKER = "model_executor.weight_checker.WeightChecker"
_SIZING = "mem_cache.allocation_sizing"
_REDACT = "redact_watermark_secrets"
_LOG = "request_logger.RequestLogger.log_"
LOGGED_EVENTS = ("received_request", "openai_received_request", "finished_request")


class Release(NamedTuple):
    module: str  # of this package. A hook that stands in it is for this release alone.
    # From where `srt/patches/` has it, under `sglang.srt`. None if the patch is not needed.
    moved: dict[str, str | None]
    refused: dict[str, str]  # options of its own that neither role can have, and why
    workers_check_keys: bool  # with --tokenizer-worker-num


RELEASES = {
    "0.5.23": Release(
        "v0_5",
        moved={},
        refused={"enable_pdmux": "it replaces the scheduler loop that drafts are exchanged in"},
        workers_check_keys=False,
    ),
    "1.0.1": Release(
        "v1_0",
        moved={
            f"{_RESULTS}._resolve_spec_v2_tokens": f"{_RESULTS}._settle_spec_v2_verify",
            f"{_SIZING}.get_alloc_reserve_per_decode": f"{_SIZING}.get_decode_ahead",
            "utils.common.get_free_cpu_memory": "utils.device.get_free_cpu_memory",
            "utils.common.is_shm_available": "utils.device.is_shm_available",
            "utils.weight_checker.WeightChecker.handle": f"{_CHECKER}.handle",
            "constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask": None,
            "entrypoints.grpc_bridge.RuntimeHandle._run_openai_request": None,
            "managers.multi_tokenizer_mixin.TokenizerWorker._dispatch_to_scheduler": None,
            "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner"
            ".get_spec_info": None,
            f"sampling.watermarking.core.{_REDACT}": f"sampling.watermarking.redaction.{_REDACT}",
            **{f"utils.{_LOG}{event}": f"observability.{_LOG}{event}" for event in LOGGED_EVENTS},
        },
        refused={
            "cp_kv_layout": "its KV cannot be addressed token by token",
            "training_free_loop": "its repeated layers cannot run a step of drafts",
            "uocr_doc_split": "it changes requests' tokens and KV between steps",
            "enable_prefill_weight_versions": "it cannot follow the KV that drafts move",
            "cuda_graph_persistence": "its archive lacks the graphs of our other widths",
            "checkpoint_prepare_on_startup": "connections to peers cannot be restored",
            "grpc_port": "only the Rust front end serves gRPC, and it bypasses our checks",
        },
        workers_check_keys=True,
    ),
}


def release_of(name: str | None = None) -> Release:
    """By default the installed one.

    One that we do not support is taken for the newest, so that the checks say what it lacks.
    """
    return RELEASES.get(name or version.release(), RELEASES["1.0.1"])
