"""In the rig's process: DSpark heads on the fake device."""

import contextlib
import copy
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from sglang.srt.runtime_context import get_exec
from srt import fake_cuda, on_cuda, rig, rounds
from srt.shapes import REAL_VOCABULARY

from sglang_spec.cli.train import sizes
from sglang_spec.dspark import checkpoint
from sglang_spec.dspark import drafting as module
from sglang_spec.dspark.config import Notes
from sglang_spec.dspark.drafting import Drafting
from sglang_spec.dspark.model import Head
from sglang_spec.protocol.messages import Sampling

CONTEXT, ACCEPTED = 1000, 8


def _paper_head():
    """For Qwen3-8B. It has no values."""
    shape = {"num_hidden_layers": 36, "num_key_value_heads": 8, "intermediate_size": 12288}
    target = transformers.Qwen3Config(vocab_size=REAL_VOCABULARY, hidden_size=4096, **shape)
    size = sizes.SIZES["paper"]
    config = sizes.head_config(size, target, sizes.spread_layers(target.num_hidden_layers))
    vocabulary = torch.arange(size.vocabulary)
    with torch.device("meta"):
        return Head(config, vocabulary).requires_grad_(False)


def _few_graphs(texts, window):
    """Capturing is slow here."""
    return mock.patch.multiple(module, GRAPH_TEXTS=(texts,), GRAPH_WINDOWS=(window,))


def count(requests, *, sampled):
    """The counts of reading a verify's hidden states, and drafting from them."""
    head = _paper_head()
    with fake_cuda.device(2**17) as device, _few_graphs(requests, 1024):
        drafting = Drafting(head, Notes(), "cuda")
        drafting.reserve(requests * CONTEXT)
        drafting.capture(table := torch.zeros(requests, 4096, dtype=torch.int32, device="cuda"))
        slots = torch.arange(requests * ACCEPTED, device="cuda")
        features = torch.zeros(len(slots), head.fc.in_features, dtype=torch.bfloat16, device="cuda")
        sampling = Sampling(1, 0.7, 20, 0.9, 0.0) if sampled else None
        ends = torch.tensor([(row, CONTEXT, 7) for row in range(requests)], device="cuda")
        device.take_counts()
        drafting.read(slots, slots, features)
        drafting.launch(table, ends, CONTEXT, [sampling] * requests, head.config.block_size, 0.0)
        return device.counts


def _own_head():
    from sglang_spec.srt.options import options_of

    return checkpoint.load(Path(options_of(rig.runner.server_args).dspark_path))


def _nodes(lengths, forest):
    return lengths.repeat(forest.counts), *forest[1:]


def trees_with_and_without_graphs():
    """Twice each, with other texts. The graphs have spare texts, tokens and context."""
    (head, notes), found = _own_head(), []
    features = torch.randn(2, 30, head.fc.in_features, generator=torch.Generator().manual_seed(0))
    sampled = Sampling(5, 0.7, 20, 0.9, 0.0)
    batches = (
        ([(0, 9, 3), (0, 30, 6), (0, 2, 9)], [None, sampled, None]),
        ([(0, 4, 3)], [None]),
    )
    with fake_cuda.device() as device, _few_graphs(4, 64):
        table = torch.arange(1, 31, device="cuda")[None]
        for graphs in (False, True):
            drafting, trees = Drafting(copy.deepcopy(head), notes, "cuda"), []
            drafting._head, drafting._dtype = (
                drafting._head.float(),
                torch.float32,
            )  # for fewer ties
            drafting.reserve(32)
            if graphs:
                drafting.capture(table)
            device.take_counts()
            for states, (ends, samplings), floor in zip(features, batches, (0.0, 0.1), strict=True):
                drafting.read(table[0], table[0] - 1, states.to("cuda"))
                on_device = torch.tensor(ends, device="cuda")
                pending = drafting.launch(table, on_device, 30, samplings, 4, floor)
                torch.cuda.synchronize()
                trees.append(np.stack(_nodes(*pending.forest()), 1))
            found.append((np.concatenate(trees), device.counts.operators))
    return found


def regions_of_its_kv():
    """For each of the memory saver's regions that a head enters: whether its KV is made there."""
    server, found = rig.scheduler.draft_worker.head, {}

    @contextlib.contextmanager
    def region(tag):
        before = server._drafting._context
        yield
        found[tag] = server._drafting._context is not before

    with mock.patch.object(rig.runner.memory_saver_adapter, "region", region):
        server.reserve()
    return found


def rounds_with_a_head():
    """With the server's own head and policy. Returns the tokens, each round's counts, and how many
    trees of the head's each round had."""
    server = rig.scheduler.draft_worker.head
    with rig.target("flashinfer") as verify, on_cuda.scheduler(real_size=False) as (device, patch):
        patch(rig.scheduler.draft_worker, "runner", verify)
        planner, noted = rig.scheduler.spectre._planner, []

        def choose(*args, head, original=planner.choose, **options):
            noted.extend([head.forest.counts.nonzero()[0]] if head else ())
            return original(*args, head=head, **options)

        patch(planner, "choose", choose)
        patch(planner, "is_worth_a_gap", lambda *_: True)
        patch(planner.head, "requests_for", lambda round_: len(round_.entries))
        patch(server, "_drafting", Drafting(*_own_head(), "cuda"))
        patch(server, "_unread", [])
        patch(rig.runner.token_to_kv_pool, "move_kv_cache", device.kernel(lambda *_slots: None))
        with _few_graphs(2, 64):
            patch(get_exec().graph.cuda_graph_config.decode, "backend", "full")
            server.reserve()
            reqs, turns = rounds.turns(device, patch, [range(5), range(9)], 5, {"temperature": 0})
    return (
        [list(req.output_ids) for req in reqs],
        [counts for counts, _ in turns],
        [*map(len, noted)],
    )
