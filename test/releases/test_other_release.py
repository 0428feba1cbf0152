"""The core of the serving tests, on the release of SGLang that the other tests do not run on.

The three servers have the same tiny model, so a drafter's own users get the plain answers.
"""

import contextlib
import functools
import json
import os
import random
import subprocess
import sys
import types
from pathlib import Path

import pytest

from families.answers import CHAINS, TREES, ask, assert_drafts_change_nothing
from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.srt.releases import version
from sglang_spec.verify.device import AS_GPU_VARIABLE
from support import releases, surface, tiny_models
from support.served import Served, at_once, eventually, role

(OTHER,) = set(version.SUPPORTED) - {version.release()}
CASES = 30


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """`target` and `drafter` run the other release, and `neighbour`, a drafter, runs this one."""
    folder = tmp_path_factory.mktemp("releases")
    model, links = tiny_models.qwen3(folder), [f"zmq://{HOST}:{free_port()}" for _ in range(2)]
    sharing = ["--spectre-tenant-slowdown", "100", "--no-spectre-draft-priority"]
    target = [*role("target", ",".join(links)), "--spectre-lookup", "off", "--page-size", "4"]
    target += ["--spectre-dspark-path", tiny_models.head_for(model, folder / "head")]
    target += ["--spectre-parse", "request", "--spectre-cost-profile", str(folder / "cost.json")]
    # With 8-bit weights, a draft would not always be the model's own greedy answer.
    drafter = [*role("draft", links[0]), *sharing, "--spectre-draft-weights", "stored"]
    launches = {
        "target": (OTHER, target),
        "drafter": (OTHER, drafter),
        "neighbour": (version.release(), [*role("draft", links[1]), "--spectre-state", "paused"]),
    }
    with contextlib.ExitStack() as stack:
        started = {}
        for name, (release, flags) in launches.items():
            env = releases.environment(release) | {AS_GPU_VARIABLE: "1", "HF_HUB_OFFLINE": "1"}
            flags = [*flags, *SMALL_POOL, *surface.FLAGS]
            server = Served(model, flags, log=folder / f"{name}.log", env=env)
            started[name] = stack.enter_context(server)
        for server in started.values():
            server.wait_ready()
        eventually(lambda: started["target"].drafters_up() == 2)
        yield types.SimpleNamespace(**started)
        for server in started.values():
            server.assert_nothing_leaked()


def output_of(module):
    env = os.environ | releases.environment(OTHER)
    command, tests = [sys.executable, "-m", module], Path(__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tests)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_it_has_every_name_that_we_use():
    assert output_of("support.audit").endswith(" 0 problems")


def test_every_patch_takes_hold():
    report = json.loads(output_of("sglang_spec.srt.loading.selfcheck"))
    assert (report["sglang"], report["supported"], report["failed_patches"]) == (OTHER, True, [])


def test_the_servers_run_their_releases_with_the_overlap_scheduler(servers):
    infos = [server.get("/server_info").json() for server in vars(servers).values()]
    assert [info["version"] for info in infos] == [OTHER, OTHER, version.release()]
    assert not any(info["disable_overlap_schedule"] for info in infos)


def test_drafts_are_accepted_and_change_nothing(servers):
    assert_drafts_change_nothing(servers.target)


@pytest.mark.parametrize("settings", [CHAINS, TREES], ids=["chains", "trees"])
def test_random_requests_get_the_plain_answers(servers, settings, request):
    """With streams, stops, grammars, penalties and logprobs, on all three routes."""
    rng = random.Random(f"{request.config.getoption('--seed')} {settings}")
    cases = [surface.random_case(rng) for _ in range(CASES)]
    expected = at_once(functools.partial(surface.answer, servers.drafter), cases, 8)
    with servers.target.settings(**settings), servers.target.counting() as risen:
        answers = at_once(functools.partial(surface.answer, servers.target), cases, 4)
    for case, ours, plain in zip(cases, answers, expected, strict=True):
        assert ours == plain, case
    assert risen["source_tokens.remote.accepted"] > 0


def test_a_seed_gives_the_same_samples_on_both_releases(servers):
    def samples(server):
        answers = server.generate("Once", 12, temperature=1.0, sampling_seed=5, n=3)
        return [tuple(answer["output_ids"]) for answer in answers]

    assert samples(servers.target) == (expected := samples(servers.neighbour))
    assert len(set(expected)) == 3


def test_a_drafter_on_one_release_drafts_for_a_target_on_the_other(servers):
    with (
        servers.drafter.settings(state="paused"),
        servers.neighbour.settings(state="on"),
        servers.target.counting() as risen,
    ):
        assert_drafts_change_nothing(servers.target)
    assert risen["source_tokens.remote.accepted"] > 0


def test_a_drafters_own_users_share_their_steps_and_keep_their_answers(servers):
    drafter, target = servers.drafter, servers.target
    alone = [ask(drafter, case)[0] for case in range(3)]
    jobs = [(server, case) for case in range(3) for server in (drafter, target)]

    def shares_steps():
        with target.settings(**CHAINS), drafter.counting() as risen:
            answers = at_once(lambda job: ask(*job)[0], jobs)
        assert answers[::2] == answers[1::2] == alone
        return risen["drafter_steps.shared"]

    eventually(shares_steps)


def test_a_heads_drafts_are_verified_and_change_nothing(servers):
    drafter, target = servers.drafter, servers.target
    with drafter.settings(state="paused"), target.settings(**CHAINS), target.counting() as risen:
        assert ask(target, 1)[0] == ask(drafter, 1)[0]
    assert risen["source_tokens.head.rejected"] > 0


def test_parse_judges_one_request_while_others_decode_beside_it(servers):
    target, judge = servers.target, {"spectre_parse": True, "spectre_parse_threshold": 0}
    exact = {"temperature": 0.8, "sampling_seed": 3, "logit_bias": {"700": 9}, "ignore_eos": True}
    expected = servers.drafter.generate("Hello", 60, **exact)["output_ids"]
    requests = [("Hello", 60, exact), ("Hi", 9, {"ignore_eos": True, "custom_params": judge})]

    def is_judged():
        other, judged = at_once(lambda r: target.generate(r[0], r[1], **r[2]), requests)
        assert other["output_ids"] == expected
        return judged["meta_info"]["spectre_judged_tokens"] == 8

    eventually(is_judged)


def test_a_judged_draft_by_the_targets_own_model_is_a_greedy_answer(servers, request):
    """Wherever the draft ends, and whichever of its segments fail."""
    rng, target = random.Random(request.config.getoption("--seed")), servers.target
    audit = functools.partial(target.generate, "Once", 99, custom_params={"spectre_parse": "audit"})
    scores = eventually(lambda: audit()["meta_info"]["spectre_parse"].get("scores"))

    def case(tokens):
        score = rng.choice(("likelihood", "likelihood", "verdict"))
        terms = {"score": score, "threshold": rng.choice((0, 0, *scores[score]))}
        terms["resume"] = rng.random() < 0.5
        fields = {f"spectre_parse_{name}": value for name, value in terms.items()}
        return rng.sample(range(100, 999), 4), tokens, fields | {"spectre_parse": True}

    def shortfalls(prompt, output):
        """Of each token's logprob from the best. A drafter may break a tie in another way."""
        reading = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
        meta = servers.drafter.generate(prompt + output, 1, reading)["meta_info"]
        pairs = zip(meta["input_top_logprobs"], meta["input_token_logprobs"], strict=True)
        return [best[0][0] - own[0] for best, own in list(pairs)[len(prompt) :]]

    cases = [case(3 + n % 70) for n in range(2 * request.config.getoption("--requests"))]
    answers = at_once(lambda c: target.generate(*c[:2], custom_params=c[2]), cases, 4)
    for (prompt, tokens, fields), answer in zip(cases, answers, strict=True):
        assert shortfalls(prompt, answer["output_ids"]) == [0] * tokens, fields
    outcomes = {answer["meta_info"]["spectre_parse"]["outcome"] for answer in answers}
    assert outcomes >= {"whole", "part", "none"}


def test_changing_a_setting_needs_the_admin_key_and_reading_does_not(servers):
    assert servers.target.post("/spectre", {"state": "paused"}).status_code == 401
    assert servers.target.status()["settings"]["state"] == "on"
