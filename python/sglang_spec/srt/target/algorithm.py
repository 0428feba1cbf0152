"""SPECTRE, as SGLang's registry of speculative algorithms knows it."""

from typing import Any

from sglang.srt.managers.overlap_utils import FutureMap
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo, get_spec

from sglang_spec.config.options import ALGORITHM
from sglang_spec.srt.target.results import NO_STATE


class _NoRelay(FutureMap):
    """SGLang's relay would wait for the device before the worker can listen to its drafters."""

    def resolve_seq_lens_cpu(self, batch: Any, stream_ordered: bool = False) -> None:
        pass

    def _resolve_spec_extras(self, batch: Any) -> None:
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

    def supports_ragged_verify(self) -> bool:
        """SGLANG_RAGGED_VERIFY_MODE=compact turns it on."""
        return True

    def supports_grammar_overlap(self) -> bool:
        return True

    supports_sampling_barrier = supports_grammar_overlap

    def build_disagg_draft_input(self, *_args: Any, **_kwargs: Any) -> Any:
        """Given None, a decode server would store the first token as NGRAM's, and fail."""
        return NO_STATE

    def create_worker(self, server_args: Any) -> type:
        from sglang_spec.srt.target.worker import SpectreWorker

        return SpectreWorker


def register() -> None:
    if get_spec(ALGORITHM) is None:
        SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=Spectre)(
            lambda _args: None
        )
