"""In the rig's process: a drafter's passes, beside Transformers' own model run on each path."""

import functools
import random

import numpy as np
import torch
from srt import rig
from transformers import AutoModelForCausalLM

from sglang_spec.policy.drafter import passes
from sglang_spec.policy.drafter.scheduler import Prefill
from sglang_spec.protocol.arrays import ragged
from sglang_spec.protocol.draft_reqs import NO_SLOT, DraftReqs
from sglang_spec.protocol.messages import Open
from sglang_spec.verify import candidates

USER_TOKENS = 12


@functools.cache
def _dense_model():
    path = rig.runner.model_config.model_path
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def _dense_logits(text):
    return _dense_model()(torch.tensor([text]), logits_to_keep=1).logits[0]


class Drafts:
    """Three requests, of which the runner has read all but the last few tokens."""

    def __init__(self, runner, unread):
        rig.scatter_kv(0)
        self.runner, self.reqs, self.rng = runner, DraftReqs(4, 128), random.Random(0)
        table = rig.runner.req_to_token_pool.req_to_token
        self._free = (
            table[4 : rig.REQUESTS + 1, : rig.SLOTS // rig.REQUESTS].flatten().tolist()
        )  # not the users'
        reqs, cached = self.reqs, np.array([9, 2, 21])
        self.rows = rows = np.array([self._open(length) for length in cached + unread])
        reqs.branch[rows] = True
        (owners, places), slots = ragged(cached), self.take(cached.sum())
        reqs.slots[rows[owners], places], reqs.cached[rows] = slots, cached
        self.prefill = Prefill(rows, 0 * cached, cached, reqs.at(rows[owners], places), slots)

    def _open(self, length):
        return self.reqs.open(Open(len(self.reqs), length, self.text(length)), 0, 0.0)

    def text(self, length):
        return [self.rng.randrange(49152) for _ in range(length)]

    def take(self, count):
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def prepare(self, steps, width):
        reqs, trees = self.reqs, self.runner.device.trees
        worth = reqs.forest.along_paths(np.multiply, reqs.forest.confidence)
        worth = worth * (reqs.node_slots == NO_SLOT) * (trees | passes.continues_chain(reqs))
        shape = passes.BeamShape(
            steps, width, 12 if trees else 1, 3 * width, trees, self.runner.widths
        )
        return passes.prepare(reqs, self.rows, worth, shape, self.take)

    def commit_some(self):
        """The first request's best draft comes true, and the second's text goes elsewhere."""
        forest = self.reqs.forest
        best = forest.token[(forest.owner == self.rows[0]) & (forest.parent < 0)][0]
        self.reqs.append(self.rows[:2], np.array([1, 1]), np.array([best, 7]))
        self.reqs.commit()

    def errors(self):
        """For each place that has children: how far they are from the dense model's."""
        reqs, forest, errors = self.reqs, self.reqs.forest, []
        for owner, node in set(zip(forest.owner.tolist(), forest.parent.tolist(), strict=True)):
            children, path = (forest.owner == owner) & (forest.parent == node), []
            while node >= 0:
                path, node = [forest.token[node], *path], forest.parent[node]
            text = [*reqs.at(owner, np.arange(reqs.length[owner])), *path]
            tokens, confidences = candidates.propose(_dense_logits(text))
            expected = dict(zip(tokens[0].tolist(), confidences[0].tolist(), strict=True))
            found = zip(forest.token[children], forest.confidence[children], strict=True)
            errors.append(float(max(abs(expected.get(t, np.inf) - c) for t, c in found)))
        return errors


class _Users:
    """Two requests of the drafter's own, which decode given tokens."""

    def __init__(self, drafts):
        self.texts, self.errors = [drafts.text(length) for length in (USER_TOKENS, 1)], []
        self._rows, self._drafts = torch.tensor([3, 1]), drafts
        self._table = rig.runner.req_to_token_pool.req_to_token
        counts = np.array([len(text) for text in self.texts])
        owners, places = ragged(counts)
        tokens = torch.tensor([token for text in self.texts for token in text])
        slots = self._table[self._rows[owners], places].long()
        drafts.runner._extend(self._rows, 0 * counts, counts, tokens, slots)

    def step(self, beam):
        from sglang.srt.model_executor.forward_batch_info import ForwardMode

        from sglang_spec.srt.step.batches import bare_batch, to_forward

        self.texts = [text + self._drafts.text(1) for text in self.texts]
        lengths, last = np.array([(len(text), text[-1]) for text in self.texts]).T.copy()
        slots = self._table[self._rows, lengths - 1].long()
        inputs = {"input_ids": torch.from_numpy(last), "out_cache_loc": slots}
        batch = bare_batch(rig.runner, ForwardMode.DECODE, self._rows, lengths, **inputs)
        output = self._drafts.runner.step(beam, to_forward(batch, rig.runner), rig.runner.forward)
        expected = torch.cat([_dense_logits(text) for text in self.texts])
        self.errors.append(float((output.logits_output.next_token_logits - expected).abs().max()))


def compare(name, shapes, *, joined, **options):
    """Runs a pass of each shape, with new text before the last. A shape is (steps, width)."""
    with rig.drafter(name, **options) as runner:
        drafts = Drafts(runner, unread=np.array([1, 3, 1]) if runner.device.trees else 1)
        runner.prefill(drafts.reqs, drafts.prefill)
        users = _Users(drafts) if joined else None
        rig.replays.clear()
        for left, shape in zip(reversed(range(len(shapes))), shapes, strict=True):
            if not left:
                drafts.commit_some()
            beam = runner.start(drafts.reqs, task := drafts.prepare(*shape))
            while not beam.is_finished:
                (users or runner).step(beam)
            passes.merge(drafts.reqs, task, beam.unpack(beam.packed()))
    return {"drafts": drafts.errors(), "users": users and users.errors, "graphs": list(rig.replays)}
