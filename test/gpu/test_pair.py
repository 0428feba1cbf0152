"""A real pair in bf16, against a plain server. It needs neither a network nor `sgl_kernel`.

A GPU's kernels round by the shape of the batch, so two right answers can part at a near tie. So
the plain server both writes its own answer and scores each token of the target's.
"""

import contextlib
import random
from typing import NamedTuple

import pytest
import torch
from gpu import cheap_rows, random_pair

from families.answers import CHAINS, TREES
from families.servers import drafter_of, target_flags
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.config.parse import Judging
from sglang_spec.policy.drafter.steps import MASKED_WIDTHS
from sglang_spec.verify.device import is_asynchronous
from sglang_spec.verify.judging import Suffix
from support import plugins, tiny_models
from support.served import Served, eventually

ROUNDING = 0.5  # of a logprob. Two bf16 implementations of these models differ by up to 0.2.
LEAST_AGREEMENT = 0.9  # the share of tokens that are the same, while all before them were
BATCH, TOKENS = 16, 32  # the largest graph is for this batch
JUDGING = "flashinfer", "cpu"  # the backends that PARSE takes
SAMPLINGS = {
    "temperature": {"temperature": 1.5},
    "top-k": {"temperature": 1.5, "top_k": 20},
    "top-p": {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01},
}


class Servers(NamedTuple):
    target: Served
    drafter: Served
    plain: Served
    backend: str


@pytest.fixture(scope="module", params=["flashinfer", "fa3", "triton", "cpu"])
def servers(request, tmp_path_factory):
    backend, folder = request.param, tmp_path_factory.mktemp(request.param)
    flags = ["--dtype", "bfloat16", "--max-total-tokens", "4096"]
    flags += ["--max-running-requests", str(BATCH)]
    # A masked step must hold every request, or most would get no draft in time.
    rows = str(min(MASKED_WIDTHS) * BATCH)
    roomy = ["--max-running-requests", rows, "--cuda-graph-max-bs-decode", rows]
    if backend != "cpu":
        request.getfixturevalue("fa3_device" if backend == "fa3" else "device")
        flags += ["--attention-backend", backend, "--cuda-graph-max-bs-decode", str(BATCH)]
        flags += ["--cuda-graph-max-bs-prefill", "64"]
    elif torch.cuda.is_available() or not is_asynchronous("cpu"):
        pytest.skip("a rehearsal, for a machine with no GPU and SGLANG_SPEC_CPU_AS_GPU=1")
    model, draft_model = random_pair.models(folder)
    ours = ["--spectre-dspark-path", tiny_models.head_for(model, folder / "head")]
    if backend in JUDGING:
        ours += ["--spectre-parse", "request", "--spectre-parse-gap", "8"]
    env = plugins.environment(folder, "gpu.cheap_rows")
    link = f"zmq://{HOST}:{free_port()}"
    drafter = drafter_of(draft_model, link, folder, *flags, *roomy, env=env)
    ours += [*target_flags(drafter, folder), *flags]
    target = Served(model, ours, log=folder / "target.log", env=env)
    plain = Served(model, [*flags, "--spectre-invariant-sampling"], log=folder / "plain.log")
    with contextlib.ExitStack() as stack:
        for server in [stack.enter_context(server) for server in (target, drafter, plain)]:
            server.wait_ready()
        eventually(target.drafters_up)
        yield Servers(target, drafter, plain, backend)


def prompts_for(count, seed):
    """Mostly short, so that each key matters. The first spans several of a kernel's tiles."""
    rng = random.Random(seed)
    lengths = [300, *(rng.randint(2, 20) for _ in range(count - 1))]
    return [rng.choices(range(5, random_pair.VOCABULARY), k=length) for length in lengths]


def score(plain, prompts, answers):
    """For each answer, from a prefill: its tokens' logprobs, and those of the best tokens."""
    texts = [prompt + answer["output_ids"] for prompt, answer in zip(prompts, answers, strict=True)]
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    for prompt, reply in zip(prompts, plain.generate(texts, 1, fields), strict=True):
        meta, start = reply["meta_info"], len(prompt)
        own = [entry[0] for entry in meta["input_token_logprobs"][start:]]
        best = [top[0][0] for top in meta["input_top_logprobs"][start:]]
        yield torch.tensor(own), torch.tensor(best)


def logprobs_of(answer):
    return torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]])


@pytest.fixture
def compare(servers, record_property):
    """Asks both servers, until the target's counters satisfy `exercised`."""
    target, drafter, plain, backend = servers

    def replays():
        return target.metric("sglang:cuda_graph_passes_total", mode="decode_cuda_graph")

    def once(prompts, params):
        request = prompts, TOKENS, {"return_logprob": True}
        before = replays()
        with target.counting() as counters:
            answers = target.generate(*request, ignore_eos=True, **params)
        # SGLang may count the last step after it has answered.
        assert backend == "cpu" or replays() - before >= total(counters, "rounds.") - 1
        expected = plain.generate(*request, ignore_eos=True, **params)
        same, errors = [], []
        for ours, theirs in zip(answers, expected, strict=True):
            equal = torch.tensor(ours["output_ids"]) == torch.tensor(theirs["output_ids"])
            same.append(int(equal.cumprod(0).sum()))
            errors.append((logprobs_of(ours) - logprobs_of(theirs))[: same[-1]])
        if not params:  # a prefill's logprobs know no temperature
            for answer, (own, best) in zip(answers, score(plain, prompts, answers), strict=True):
                errors += [logprobs_of(answer) - own, best - own]
        return counters, same, torch.cat(errors)

    def run(count, exercised, **params):
        same, errors, telling = [], [], 0
        # A short answer can end before a drafter has compiled its kernels, or earned any trust.
        for attempt in range(30):
            counters, lengths, differences = once(prompts_for(count, attempt), params)
            assert target.drafters_up() or drafter.status()["settings"]["state"] == "paused"
            same, errors = same + lengths, [*errors, differences]
            if (telling := telling + count * bool(exercised(counters))) >= BATCH:
                break
        error = torch.cat(errors).abs().max().item()
        agreement = sum(same) / sum(min(n + 1, TOKENS) for n in same)
        record_property("identical_answers", f"{same.count(TOKENS)} of {len(same)}")
        record_property("token_agreement", round(agreement, 3))
        record_property("logprob_error", round(error, 3))
        assert error <= ROUNDING
        assert agreement >= LEAST_AGREEMENT
        assert telling >= BATCH, str({name: count for name, count in counters.items() if count})

    return run


def total(counters, prefix):
    return sum(count for name, count in counters.items() if name.startswith(prefix))


def drafted(counters):
    return all(counters[f"source_tokens.remote.{end}"] > 10 for end in ("accepted", "rejected"))


def branched(counters):
    """A draft had two first tokens, on average."""
    drafts = total(counters, "request_rounds.") - total(counters, "fallbacks.")
    return drafted(counters) and total(counters, "position_tokens.1.") >= 2 * drafts


def test_steps_with_no_drafts(servers, compare):
    with servers.target.settings(state="paused"):
        compare(BATCH, lambda counters: counters["rounds.plain"] == total(counters, "rounds."))


@pytest.mark.parametrize("count", [3, BATCH], ids=["padded-batch", "full-batch"])
@pytest.mark.parametrize("steps", [1, 3, 7])
def test_chains(servers, compare, count, steps):
    with servers.target.settings(**CHAINS, num_steps=steps):
        compare(count, drafted)


@pytest.mark.parametrize("count", [3, BATCH], ids=["padded-batch", "full-batch"])
def test_trees(servers, compare, count):
    with servers.target.settings(**TREES):
        compare(count, branched)


@pytest.mark.parametrize("count", [5, BATCH], ids=["padded-batch", "full-batch"])
@pytest.mark.parametrize("settings", [CHAINS, TREES], ids=["chains", "trees"])
def test_packed_steps(servers, compare, count, settings):
    if servers.backend == "triton":
        pytest.skip("its steps are padded")
    beyond = f"position_tokens.{cheap_rows.SHARED_WIDTH}."
    with servers.target.settings(**settings, num_steps=cheap_rows.SHARING_STEPS):
        compare(count, lambda counters: drafted(counters) and total(counters, beyond))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_seeded_sampling(servers, compare, sampling):
    def guessed_the_noise(counters):
        """Without the target's noise, few guesses would be right."""
        return drafted(counters) and counters["source_tokens.remote.accepted"] > 4 * BATCH

    # This drafter is as slow as its target, which stops waiting for one that misses deadlines.
    with servers.target.settings(**CHAINS, num_steps=3):
        compare(BATCH, guessed_the_noise, sampling_seed=7, **SAMPLINGS[sampling])


def test_an_untrained_dspark_head(servers, compare):
    with servers.drafter.settings(state="paused"), servers.target.settings(**CHAINS):
        compare(BATCH, lambda counters: total(counters, "source_tokens.head.") > 10)


@pytest.fixture
def parsed(servers):
    """The first answer for which a draft came in time to be judged."""
    if servers.backend not in JUDGING:
        pytest.skip("PARSE needs FlashInfer")

    def ask(prompt, fields):
        answer = servers.target.generate(prompt, TOKENS, ignore_eos=True, custom_params=fields)
        return answer["meta_info"]["spectre_parse"]["outcome"] in ("audit", "whole") and answer

    return lambda prompt, **fields: eventually(lambda: ask(prompt, fields), 30)


def test_parse_scores_each_prefix_as_a_plain_call_would(servers, parsed):
    suffix = Suffix.of(random_pair.tokenizer(random_pair.VOCABULARY), Judging())
    asking = {"return_logprob": True, "token_ids_logprob": list(suffix.verdicts)}
    for prompt in prompts_for(6, seed=98):
        answer = parsed(prompt, spectre_parse="audit")
        audit, start = answer["meta_info"]["spectre_parse"], prompt + answer["output_ids"][:1]
        scores = {name: torch.tensor(x, dtype=torch.float64) for name, x in audit["scores"].items()}
        [(logprobs, _)] = score(servers.plain, [start], [{"output_ids": audit["draft"]}])
        segments = logprobs.double().tensor_split(audit["boundaries"])[:-1]
        worst = torch.stack([segment.mean() for segment in segments]).cummin(0).values
        torch.testing.assert_close(scores["likelihood"].log(), worst, atol=ROUNDING / 2, rtol=0)
        for length, margin in zip(audit["boundaries"], scores["verdict"].logit(), strict=True):
            text = [*start, *audit["draft"][:length], *suffix.tokens]
            meta = servers.plain.generate(text, 1, asking)["meta_info"]
            right, wrong = (entry[0] for entry in meta["output_token_ids_logprobs"][0])
            assert margin.item() == pytest.approx(right - wrong, abs=ROUNDING)


def test_parse_keeps_the_kv_of_a_draft_that_passes(servers, parsed):
    for prompt in prompts_for(6, seed=99):
        text = prompt + parsed(prompt, spectre_parse=True, spectre_parse_threshold=0)["output_ids"]
        after = servers.target.generate(text, 8, {"return_logprob": True}, ignore_eos=True)
        assert after["meta_info"]["cached_tokens"] == len(text) - 1
        [(expected, _)] = score(servers.plain, [text], [after])
        torch.testing.assert_close(logprobs_of(after), expected, atol=ROUNDING, rtol=0)


def test_no_error_was_survived_and_no_kv_leaked(servers):
    for server in (servers.target, servers.drafter):
        assert not total(server.status()["counters"], "errors")
        server.assert_nothing_leaked()
