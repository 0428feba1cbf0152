"""SPECTRE, as SGLang's registry of speculative algorithms knows it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.managers.overlap_utils import FutureMap
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo, get_spec

from sglang_spec.config.options import ALGORITHM
from sglang_spec.srt import register as patches
from sglang_spec.srt.models import is_recurrent
from sglang_spec.srt.options import options_of
from sglang_spec.srt.target.results import NO_STATE

RECURRENT_RUNNING_REQUESTS = 48  # as with NGRAM


class _NoRelay(FutureMap):
    """SGLang's relay would wait for the device before the worker can listen to its drafters."""

    def resolve_seq_lens_cpu(self, batch: Any, stream_ordered: bool = False) -> None:
        pass

    def _resolve_spec_extras(self, batch: Any) -> None:
        pass

    def resolve_mixed_spec_tails(self, batch: Any) -> None:
        pass

    def stash(self, future_indices: Any, payload: Any) -> None:
        pass


class Spectre(CustomSpecAlgo):
    # The scheduler calls these, but `CustomSpecAlgo` lacks them.
    carries_draft_hidden_states = SpeculativeAlgorithm.carries_draft_hidden_states
    need_topk = SpeculativeAlgorithm.need_topk

    def create_future_map(self, device: Any, req_to_token_pool: Any, **_needs: Any) -> FutureMap:
        return _NoRelay(device, self, req_to_token_pool)

    def is_ngram(self) -> bool:
        """Like NGRAM, we have no local draft model, and verify with a custom mask.

        SGLang then sizes pools and captures graphs for us as it does for NGRAM.
        """
        return True

    def has_draft_kv(self) -> bool:
        return False

    def supports_grammar_overlap(self) -> bool:
        return True

    supports_sampling_barrier = supports_grammar_overlap

    def supports_mixed_chunk(self) -> bool:
        return True

    def handle_server_args(self, server_args: Any) -> None:
        """SGLang sets a recurrent state aside for each row that a verify could have."""
        if is_recurrent(model_config_of(server_args._cfg)):
            if (options := options_of(server_args)).may_narrow:
                server_args.speculative_num_draft_tokens = options.num_steps + 1
            if server_args.max_running_requests is None:
                server_args.max_running_requests = RECURRENT_RUNNING_REQUESTS

    def build_disagg_draft_input(self, *_args: Any, **_kwargs: Any) -> Any:
        """Given None, a decode server would store the first token as NGRAM's, and fail."""
        return NO_STATE

    def create_worker(self, server_args: Any) -> type:
        from sglang_spec.srt.target.worker import SpectreWorker

        return SpectreWorker


def allow_lora(original: Callable[[Any], None], server_args: Any) -> None:
    if server_args.speculative_algorithm != ALGORITHM:
        original(server_args)


def register() -> None:
    patches.require({"target"}, "every")
    if get_spec(ALGORITHM) is None:
        SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=Spectre)(
            lambda _args: None
        )
