"""A Qwen3 drafter on two ranks, for Qwen3-MoE targets on two ranks."""

import collections
import re

import pytest

from families.answers import (
    CHAINS,
    ask,
    assert_computes_what_transformers_does,
    assert_drafts_change_nothing,
)
from families.servers import drafter_of, target_of
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.policy.cost import read_profile
from sglang_spec.policy.parse.route import FIRST_TRIALS
from support import tiny_models
from support.served import at_once, eventually


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    folder, link = tmp_path_factory.mktemp("drafter"), f"zmq://{HOST}:{free_port()}"
    with drafter_of(tiny_models.qwen3(folder), link, folder, "--tp-size", "2") as server:
        yield server


@pytest.fixture(scope="class")
def target(request, drafter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    model = tiny_models.qwen3_moe(folder)
    flags = ["--tp-size", "2", *request.cls.flags]
    flags += ["--spectre-dspark-path", tiny_models.head_for(model, folder / "head")]
    with target_of(model, drafter, folder, *flags) as server:
        yield server
        server.assert_nothing_leaked()
    drafter.assert_nothing_leaked()


class TestTensorParallelism:
    flags = ("--log-level", "debug", "--spectre-parse", "request")

    def test_the_experts_are_computed_rightly(self, target):
        assert_computes_what_transformers_does(target)

    def test_drafts_are_accepted_and_change_nothing(self, target):
        assert_drafts_change_nothing(target)

    def test_a_heads_drafts_are_verified_and_change_nothing(self, target, drafter):
        with target.settings(state="paused"):
            expected, _ = ask(target, 1)
        with drafter.settings(state="paused"), target.settings(**CHAINS), target.counting() as seen:
            assert ask(target, 1)[0] == expected
        assert seen["source_tokens.head.rejected"] > 0

    def test_all_ranks_keep_the_kv_of_a_judged_draft(self, target):
        prompt, fields = (
            list(range(500, 520)),
            {"spectre_parse": True, "spectre_parse_threshold": 0},
        )

        def judged():
            answer = target.generate(prompt, 9, ignore_eos=True, custom_params=fields)
            return answer["meta_info"]["spectre_judged_tokens"] == 8 and answer["output_ids"]

        text = prompt + eventually(judged)
        cached = target.generate(text, 4, {"return_logprob": True})["meta_info"]
        target.flush()
        fresh = target.generate(text, 4, {"return_logprob": True})["meta_info"]
        assert cached["cached_tokens"] == len(text) - 1
        assert cached["output_token_logprobs"] == fresh["output_token_logprobs"]

    def test_the_cost_profile_wakes_more_experts_with_more_tokens(self, target):
        log = target.log.read_text().partition("measuring the cost")[2].partition("costs are in")[0]
        woken = collections.defaultdict(list)
        for tokens, experts in re.findall(r"(\d+) tokens woke (\d+) experts", log):
            woken[int(tokens)].append(int(experts))
        profile = read_profile(target.log.with_name("cost.json").read_bytes())
        assert set(woken) == set(profile.rows)
        assert set(woken[1]) == {tiny_models.EXPERTS_PER_TOKEN}
        assert max(woken[1]) < min(woken[4])
        assert max(woken[4]) < min(woken[24])

    def test_the_drafters_ranks_draft_inside_their_own_users_steps(self, target, drafter):
        alone = [ask(drafter, case)[0] for case in range(2)]
        drafter.flush()
        jobs = [(server, case) for case in range(2) for server in (drafter, target)]
        with target.settings(**CHAINS):
            answers = at_once(lambda job: ask(*job)[0], jobs)
        assert answers[::2] == alone
        assert drafter.status()["counters"]["drafter_steps.shared"] > 0


@pytest.mark.slow
def test_a_server_that_may_judge_all_requests_stops_when_that_does_not_pay(drafter, tmp_path):
    """Nothing that the drafter writes is likely to a target with other random weights."""

    def outcome(**fields):
        answer = target.generate([500, 501], 12, ignore_eos=True, custom_params=fields)
        return answer["meta_info"]["spectre_parse"]["outcome"]

    model = tiny_models.qwen3_moe(tmp_path)
    with target_of(model, drafter, tmp_path, "--spectre-parse", "all") as target:
        outcomes = [outcome() for _ in range(FIRST_TRIALS + 5)]
        assert outcomes[0] != "exact_is_faster"
        assert outcomes[FIRST_TRIALS:].count("exact_is_faster") >= 4
        assert outcome(spectre_parse=True) != "exact_is_faster"
        target.assert_nothing_leaked()


@pytest.mark.slow
class TestDpAttentionWithExpertParallelism:
    """These steps are padded to one width, as on a GPU."""

    flags = ("--attn-dp-size", "2", "--ep-size", "2")

    @pytest.fixture(autouse=True)
    def _both_groups_up(self, target):
        eventually(lambda: target.status()["other_replicas"][0]["drafters"][0]["up"])

    def test_the_experts_are_computed_rightly(self, target):
        assert_computes_what_transformers_does(target)

    def test_drafts_are_accepted_and_change_nothing(self, target):
        assert_drafts_change_nothing(target)

    @pytest.mark.parametrize("group", [0, 1])
    def test_each_group_gets_drafts_while_the_other_is_idle(self, target, group):
        with target.settings(**CHAINS):
            eventually(lambda: ask(target, 0, {"routed_dp_rank": group})[1])
