"""With `--enable-mixed-chunk`, running requests take a plain step inside each prefill's batch."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sglang_spec.policy.target.round import Block
from sglang_spec.srt.step.batches import set_lengths
from sglang_spec.srt.target.results import Progress, StepInFlight
from sglang_spec.srt.target.runner import Loaded
from sglang_spec.verify.device import upload
from sglang_spec.verify.layout import Layout


class MixedStep:
    """The running requests stand last. SGLang placed them before the step in flight had ended."""

    def __init__(
        self, batch: Any, in_flight: StepInFlight | None, grammar_barrier: Callable[[], None] | None
    ) -> None:
        self._prompts = prompts = len(batch.reqs) - len(batch.decoding_reqs)
        running = types.SimpleNamespace(reqs=batch.reqs[prompts:], has_grammar=batch.has_grammar)
        self.progress = Progress(running, in_flight, grammar_barrier)
        contexts, roots = self.progress.ends(batch.device)
        batch.prefix_lens = [*batch.prefix_lens[:prompts], *contexts.tolist()]
        lengths = np.add(batch.prefix_lens, batch.extend_lens)
        parts = lengths, lengths - 1, np.arange(len(lengths))
        on_device, positions, owners = upload(parts, batch.device)
        set_lengths(batch, lengths, on_device)
        tokens = roots if isinstance(roots, torch.Tensor) else upload((roots,), batch.device)[0]
        table = batch.req_to_token_pool.req_to_token
        slots = table[batch.req_pool_indices[prompts:], positions[prompts:]]
        batch.input_ids = torch.cat((batch.input_ids[: -len(slots)], tokens))
        batch.out_cache_loc = torch.cat((batch.out_cache_loc[: -len(slots)], slots))
        # To the sampler it is a step of one row for each request.
        unused = np.zeros((len(lengths), 1), np.int64)
        layout = Layout(unused, unused, np.ones_like(lengths), lengths - 1)
        self.loaded = Loaded(layout, layout.counts, owners, positions, 1)

    def unseen(self) -> Block:
        """The tokens in flight. What a prompt's earlier chunk yielded is no part of its text."""
        tokens, counts = self.progress.read()
        return Block(
            np.pad(tokens, ((self._prompts, 0), (0, 0))), np.pad(counts, (self._prompts, 0))
        )


def append_hidden_states(
    original: Callable[..., int], processor: Any, *, req: Any, **step: Any
) -> int:
    count, offset = len(req.hidden_states), original(processor, req=req, **step)
    if 0 < count < len(req.hidden_states) and step["extend_input_len"] == 1:
        if req.return_hidden_states == "last":
            del req.hidden_states[:-1]
        else:
            req.hidden_states.extend(req.hidden_states.pop())
    return offset
