"""Serves a DSpark head beside the target's model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE

from sglang_spec.config.declare import ConfigError
from sglang_spec.dspark import checkpoint, config
from sglang_spec.dspark.drafting import Drafting, bytes_per_slot, graph_bytes
from sglang_spec.dspark.trees import PendingTrees
from sglang_spec.policy.target.planner import HeadTrees
from sglang_spec.policy.target.requests import RequestTable
from sglang_spec.policy.target.round import Plan
from sglang_spec.protocol.arrays import look_up
from sglang_spec.srt.memory import has_graphs
from sglang_spec.srt.options import options_of
from sglang_spec.verify.accept import Accepted
from sglang_spec.verify.device import Stopwatch, upload

_PROBES = 64
_MOST_UNREAD = 256  # tokens, unless one step has more
_TOLERANCE = 0.01  # far above a change of precision, and below what fine-tuning does


def add_head_kv(
    original: Callable[..., int], sizer: Any, pool: Any, *args: Any, **kwargs: Any
) -> int:
    """The bytes of a token in the KV pool. The head keeps its own for each."""
    path = options_of(pool.server_args).dspark_path
    own = bytes_per_slot(config.read(config.locate(path))[0]) if path else 0
    return original(sizer, pool, *args, **kwargs) + own


class HeadRun(NamedTuple):
    """It stands before the copy of its step's tokens, so the round's one read brings it too."""

    reqs: list[Any]
    trees: PendingTrees
    stopwatch: Stopwatch

    def trees_for(self, entries: dict[Any, int]) -> HeadTrees:
        """`entries` are by SGLang's request."""
        seconds = self.stopwatch.wait()
        return HeadTrees(look_up(entries, self.reqs), *self.trees.forest(), seconds)


class HeadServer:
    """Made before the KV pool is sized, which then allows for the head's weights."""

    def __init__(self, runner: Any, path: str, *, leader: bool) -> None:
        self._runner, folder = runner, config.locate(path)
        description, notes = config.read(folder)
        self.layers, self.graph_bytes = description.target_layer_ids, graph_bytes(description)
        tokens = torch.linspace(0, description.vocab_size - 1, _PROBES).long()
        # All ranks take part in an embedding.
        embedded = runner.model.get_input_embeddings()(tokens.to(runner.device))
        if not leader:
            return
        head, _ = checkpoint.load(folder)
        ours, theirs = (x.detach().cpu().float() for x in (head.embed_tokens(tokens), embedded))
        if (ours / ours.norm() - theirs / theirs.norm()).norm() > _TOLERANCE:
            target = runner.model_config.model_path
            raise config.other_target(path, notes, target, "their embeddings differ")
        self._drafting = Drafting(head, notes, runner.device)
        self._unread: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._unread_tokens = 0

    def reserve(self) -> None:
        """Its graphs read only its own weights, so they outlast an update of the target's."""
        runner = self._runner
        try:
            # So that an owner who releases the KV's memory, as for training, gets this too.
            with runner.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
                self._drafting.reserve(runner.max_total_num_tokens + runner.page_size)
            if has_graphs(runner):
                self._drafting.capture(runner.req_to_token_pool.req_to_token)
        except torch.OutOfMemoryError:
            raise ConfigError(
                "The DSpark head's own KV and graphs do not fit: lower --mem-fraction-static."
            ) from None

    def write(
        self, slots: torch.Tensor, positions: torch.Tensor, output: Any, rows: torch.Tensor
    ) -> None:
        # Under load the head seldom runs, and reading many steps at once is much cheaper.
        if self._unread_tokens + len(slots) > _MOST_UNREAD:
            self._catch_up()
        self._unread.append((slots, positions, output.hidden_states[rows]))
        self._unread_tokens += len(slots)

    def _catch_up(self) -> None:
        if self._unread:
            self._drafting.read(*map(torch.cat, zip(*self._unread, strict=True)))
            self._unread, self._unread_tokens = [], 0

    def launch(
        self, batch: Any, count: int, plan: Plan, requests: RequestTable, accepted: Accepted
    ) -> HeadRun:
        """Queues drafts for the first `count` requests, from what the plan's step will accept."""
        round_, entries = plan.round, plan.round.entries[:count]
        contexts = requests["length"][entries] - 1
        samplings = [requests.arrived_as[entry].sampling for entry in entries.tolist()]
        with Stopwatch(batch.device) as stopwatch:
            self._catch_up()
            (before,), counts = upload((contexts,), batch.device), accepted.counts[:count]
            anchors = accepted.tokens[:count].gather(1, counts[:, None] - 1)[:, 0]
            parts = batch.req_pool_indices[:count], before + counts, anchors
            trees = self._drafting.launch(
                self._runner.req_to_token_pool.req_to_token,
                torch.stack(parts, 1),
                int(contexts.max()) + accepted.tokens.shape[1],
                samplings,
                round_.options.num_steps,
                round_.floor,
            )
        return HeadRun(batch.reqs[:count], trees, stopwatch)
