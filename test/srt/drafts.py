"""In the rig's process: a drafter's steps, beside Transformers' own model run on each path."""

import functools
import random

import numpy as np
import torch
from srt import rig
from transformers import AutoModelForCausalLM

from sglang_spec.policy.drafter.choice import PICK
from sglang_spec.policy.drafter.steps import Steps
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.slots import NO_SLOT
from sglang_spec.verify import candidates

USER_TOKENS = 12


@functools.cache
def _dense_model():
    path = rig.runner.model_config.model_path
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def _dense_logits(text):
    return _dense_model()(torch.tensor([text]), logits_to_keep=1).logits[0]


class Requests:
    """Takes the place of the drafter's scheduler, so that its steps are always the same."""

    def __init__(self, service, texts, slots, sampling=None, masked=0):
        self.masked = masked  # the width of its steps
        self.runner, self.reqs, self.steps = service._runner, service._reqs, Steps(service._reqs)
        self._sessions = service._sessions
        self.reqs.kv.add_spare(slots)
        opens = [m.Open(n, len(text), text, sampling=sampling) for n, text in enumerate(texts)]
        self.entries = np.array([self.reqs.open(opened, 0, 0.0) for opened in opens])

    def lay_out(self, width):
        """A text's unread tokens, or else so many of its tree's newest nodes."""
        picks = []
        for entry in self.entries:
            req, nodes = self.reqs.facts[entry], self.reqs.nodes[entry]
            if unread := req["length"] - req["cached"]:
                picks.append((entry, 0, unread))
                continue
            for node in nodes[1 : req["size"]]:
                node["depth"] = 1 + nodes["depth"][node["parent"]] * (node["parent"] > 0)
            tips = (nodes["slot"][: req["size"]] == NO_SLOT).nonzero()[0][1:]
            picks += [(entry, node, 1) for node in tips[-m.CANDIDATES :][:width]]
        table = np.zeros(len(picks), PICK)
        table["entry"], table["node"], table["rows"] = np.array(picks).T
        counts = self._sessions.token_counts
        return self.steps.lay_out(table, counts, self.runner.vocab_size, self.masked)

    def load(self, *widths):
        """A pass."""
        self.runner.load(steps := [self.lay_out(width) for width in widths])
        return steps

    def finish(self, steps):
        self.steps.finish(steps, *self.runner.read())

    def append(self, tokens):
        """One for each request, as from their target."""
        asks = np.zeros(len(tokens), m.ASK)
        asks["start"], asks["tokens"] = self.reqs["length"][self.entries], 1
        buffers = {"asks": asks.tobytes(), "tokens": np.array(tokens, m.TOKEN).tobytes()}
        self.reqs.follow(self.entries, m.TreeUpdate(0, 0.0, 1.0, **buffers), 0.0)


def _errors(reqs, entry):
    """For each node that has children: how far they are from the dense model's."""
    nodes, cached = reqs.nodes[entry, : reqs["size"][entry]], reqs["cached"][entry]
    for node in nodes["child"].nonzero()[0]:
        children, path = nodes[1:][nodes["parent"][1:] == node], []
        while node:
            path, node = [node, *path], nodes["parent"][node]
        text = [*reqs.texts[entry, :cached], *nodes["token"][path]]
        logits = _dense_logits(np.array(text).tolist())
        expected = dict(zip(*(t[0].tolist() for t in candidates.propose(logits)), strict=True))
        yield max(abs(expected.get(c["token"], np.inf) - float(c["confidence"])) for c in children)


def users_batch(rows, lengths, adapters=(), **inputs):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from sglang_spec.srt.step.batches import bare_batch, to_forward

    mode = ForwardMode.EXTEND if "extend_lens" in inputs else ForwardMode.DECODE
    return to_forward(bare_batch(rig.runner, mode, rows, lengths, adapters, **inputs), rig.runner)


class _Users:
    """Two requests of the drafter's own, which decode given tokens. The first has the adapter."""

    def __init__(self, text):
        self.texts, self.errors, self._text = [text(USER_TOKENS), text(1)], [], text
        self._rows, self._table = torch.tensor([3, 1]), rig.runner.req_to_token_pool.req_to_token
        self._adapters = [*rig.runner.lora_manager.loras] if rig.runner.lora_manager else []
        counts = [len(text) for text in self.texts]
        slots = torch.cat([self._table[r, :n] for r, n in zip(self._rows, counts, strict=True)])
        tokens = torch.tensor([token for text in self.texts for token in text])
        sizes = {"extend_lens": counts, "prefix_lens": [0, 0], "extend_num_tokens": len(tokens)}
        inputs = {"input_ids": tokens, "out_cache_loc": slots.long(), **sizes}
        rig.runner.forward(users_batch(self._rows, np.array(counts), self._adapters, **inputs))

    def step(self, runner, step):
        self.texts = [text + self._text(1) for text in self.texts]
        lengths, last = np.array([(len(text), text[-1]) for text in self.texts]).T.copy()
        slots = self._table[self._rows, lengths - 1].long()
        inputs = {"input_ids": torch.from_numpy(last), "out_cache_loc": slots}
        batch = users_batch(self._rows, lengths, self._adapters, **inputs)
        expected = torch.cat([_dense_logits(text) for text in self.texts])
        if self._adapters:
            expected[0] = rig.runner.forward(batch).logits_output.next_token_logits[0]
            assert (expected[0] - _dense_logits(self.texts[0])).abs().max() > 0.1
        output = runner.join(step, batch, rig.runner.forward)
        self.errors.append(float((output.logits_output.next_token_logits - expected).abs().max()))


def compare(name, widths, *, joined, masked=0, **options):
    """Runs a step of each width, and then as many again on new text. At first each is launched
    before the last is read, and then they are one pass."""
    rng, errors = random.Random(0), []

    def text(length):
        return [rng.randrange(49152) for _ in range(length)]

    name = rig.runner.decode_attention_backend_str if name == "cpu" else name
    with rig.drafter(name, **options) as service:
        rig.scatter_kv(0)
        table = rig.runner.req_to_token_pool.req_to_token
        free = table[4 : rig.REQUESTS + 1, : rig.SLOTS // rig.REQUESTS]  # not the users'
        slots = free.flatten().long().numpy()
        for pool in rig.runner.token_to_kv_pool.k_buffer:
            pool[slots] = torch.nan
        drafts = Requests(service, map(text, (10, 5, 41)), slots, masked=masked)
        runner, reqs, read = drafts.runner, drafts.reqs, np.array([9, 2, 40])
        runner.prefill(drafts.steps.lay_out_prefill(drafts.entries, read, runner.vocab_size))
        users, last = _Users(text) if joined else None, None
        rig.replays.clear()
        for passes in ([[width] for width in widths], [widths]):
            for own in passes:
                for step in (steps := drafts.load(*own)):
                    users.step(runner, step) if users else runner.launch(step)
                if last:
                    drafts.finish(last)
                last = steps
            last = drafts.finish(last)
            errors += [e for entry in drafts.entries for e in _errors(reqs, entry)]
            # The second request's text goes elsewhere, and the others' best drafts come true.
            best = reqs.nodes["token"][drafts.entries, 1]
            drafts.append([best[0], 7, best[2]])
    for pool in rig.runner.token_to_kv_pool.k_buffer:
        pool.nan_to_num_()
    return {
        "drafts": errors,
        "tokens": reqs.nodes["token"][drafts.entries, :30].tolist(),
        "widths": runner.masked_widths,
        "users": users and users.errors,
        "graphs": list(rig.replays),
    }


def lanes():
    """The rows that a drafter's table hands out, also after a flush, and all that it has."""
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

    from sglang_spec.srt.drafter import hooks

    pool = object.__new__(ReqToTokenPool)
    hooks.add_lanes(ReqToTokenPool.__init__, pool, 3, 8, "cpu", False)
    handed_out = sorted(pool.alloc_rows(pool.available_size()))
    pool.clear()
    return handed_out, sorted(pool.free_slots), len(pool.req_to_token) - 1 - hooks.LANES
