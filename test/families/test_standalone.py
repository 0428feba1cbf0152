"""SGLang's own STANDALONE on our CPU platform, where it serves as the rival."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from families import answers
from families.servers import SMALL_POOL
from support import tiny_models
from support.served import Served, at_once
from support.tiny_models import LINEAR_ATTENTION, SHAPE

# Greedy and sampled. SGLang 0.5.23 applies a penalty only roughly when it speculates.
CASES = [case for case in range(24) if "frequency_penalty" not in answers.SAMPLINGS[case % 3]]


def standalone(draft, topk, tokens):
    sizes = {"num-steps": 3, "eagle-topk": topk, "num-draft-tokens": tokens}
    options = {"algorithm": "STANDALONE", "draft-model-path": draft, **sizes}
    return [f"--speculative-{name}={value}" for name, value in options.items()]


def serve(model, flags, log):
    """Each case's answer with its logprobs, and the accept length of a long greedy one."""
    with Served(model, [*SMALL_POOL, *flags], log=log) as server:
        server.wait_ready()
        replies = at_once(functools.partial(answers.ask, server), CASES, 3)
        meta = server.generate(list(range(1000, 1040)), 200, ignore_eos=True)["meta_info"]
        server.assert_nothing_leaked()
    assert "one operator at a time" not in log.read_text()
    return [answer for answer, _ in replies], meta.get("spec_accept_length")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    model = tiny_models.qwen3(folder / "model")
    return model, serve(model, [], folder / "log")[0]


@pytest.mark.parametrize(
    ("topk", "tokens"), [pytest.param(1, 4, marks=pytest.mark.slow), (3, 8)], ids=["chain", "tree"]
)
def test_it_accepts_drafts_and_gives_plain_decodings_answers(plain, tmp_path, topk, tokens):
    model, expected = plain
    actual, accept_length = serve(model, standalone(model, topk, tokens), tmp_path / "log")
    assert actual == expected
    assert accept_length > 2.5  # the first draft alone could give no more than 2


def test_a_branch_sees_its_requests_text_and_its_own_drafts():
    from sglang_spec.srt.cpu.standalone import DraftSteps

    pool = SimpleNamespace(req_to_token=torch.arange(30, dtype=torch.int32).view(3, 10))
    runner = SimpleNamespace(attn_backend=SimpleNamespace(), req_to_token_pool=pool)
    rows, lengths, slots = torch.tensor([2, 1]), torch.tensor([1, 2]), torch.arange(100, 112)
    steps = DraftSteps(runner, topk=2, steps=3)
    with mock.patch("sglang_spec.cpu.ops.AttentionStep", lambda *parts: parts):
        steps.init_forward_metadata(
            SimpleNamespace(req_pool_indices=rows, seq_lens=lengths, out_cache_loc=slots)
        )
    seen = [
        [table[row, : before + new].tolist() for row, before, new in zip(*spans, strict=True)]
        for table, *spans in (backend.step for backend in steps.attn_backends)
    ]
    assert seen == [
        [[20, 100], [20, 103], [10, 11, 106], [10, 11, 109]],
        [[20, 100, 101], [20, 103, 104], [10, 11, 106, 107], [10, 11, 109, 110]],
    ]


@pytest.mark.parametrize(
    ("target", "draft", "flags", "cause"),
    [
        ("Qwen3", "Qwen3Next", [], "cannot be rolled back"),
        ("Qwen3", "Qwen3Moe", [], "would load it as Qwen3MoeForCausalLMMTP"),
        ("Qwen3Next", "Qwen3", [], "verify only chains"),
        ("Qwen3", "Qwen3", ["--attention-backend=triton"], "the CPU platform's own attention"),
        ("Qwen3", "Qwen3", ["--speculative-draft-model-quantization=fp8"], "8-bit weights"),
    ],
)
def test_what_cannot_work_stops_the_launch(tmp_path, target, draft, flags, cause):
    from sglang.srt.server_args import prepare_server_args

    for family in (target, draft):
        shape = SHAPE | (LINEAR_ATTENTION if family == "Qwen3Next" else {})
        config = getattr(transformers, f"{family}Config")
        config(**shape, architectures=[f"{family}ForCausalLM"]).save_pretrained(tmp_path / family)
    flags = [f"--model-path={tmp_path / target}", *standalone(tmp_path / draft, 2, 6), *flags]
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match=cause):
        prepare_server_args(flags).resolve_once()
