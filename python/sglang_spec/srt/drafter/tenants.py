"""What the drafter's own users are doing, read from SGLang's scheduler."""

import itertools
from collections.abc import Callable
from typing import Any

from sglang_spec.srt.releases.current import is_paused

# Like SGLang's own admission, count on no more of an answer than this.
_LONGEST_ANSWER = 4096


def active_requests(scheduler: Any) -> set[Any]:
    batches = (scheduler.running_batch, scheduler.last_batch)
    running = (req for batch in batches if batch is not None for req in batch.reqs)
    chunked = [scheduler.chunked_req] if scheduler.chunked_req is not None else []
    waiting = scheduler.waiting_queue[: scheduler.max_running_requests]
    return {req for req in itertools.chain(running, chunked, waiting) if not req.finished()}


def next_decode(scheduler: Any) -> Any:
    """The running batch, if its decode step is likely to be the next step. Otherwise None."""
    batch = scheduler.running_batch
    admits = scheduler.waiting_queue and not batch.batch_is_full
    return None if batch.is_empty() or admits or scheduler.chunked_req is not None else batch


def kv_demand(requests: set[Any], page_size: int) -> int:
    """Slots that these requests may yet ask for."""
    return sum(
        req.seqlen
        - req.kv.kv_allocated_len
        + min(req.sampling_params.max_new_tokens - len(req.output_ids), _LONGEST_ANSWER)
        * (req.beam_group.beam_width if req.beam_group else 1)
        + 2 * page_size
        for req in requests
    )


def is_suspended(scheduler: Any) -> bool:
    """The owner has paused the engine, or given its memory away, as for a weight update."""
    updater = scheduler.weight_updater
    return is_paused(scheduler) or bool(updater.offload_tags) or updater._session is not None


class LaunchProbe:
    """Finds out whether the device has to wait for the host, between two plain steps."""

    def __init__(self, new_event: Callable[[], Any]) -> None:
        self._new_event = new_event
        self._step_end: Any = None
        self._is_late: bool | None = None

    def note_launch(self, quiet_turns: int) -> None:
        """Of a step with no rows of ours, after so many turns in which we did nothing."""
        if quiet_turns == 1:
            self._step_end = self._new_event()
            self._step_end.record()
        elif quiet_turns == 2 and self._step_end:
            self._is_late = self._step_end.query()

    def take(self) -> bool | None:
        """None if there were no two such steps since the last call."""
        is_late, self._step_end, self._is_late = self._is_late, None, None
        return is_late
