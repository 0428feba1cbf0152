"""Recurrent layers, LoRA, mixed chunks and hidden states, on targets that combine them.

A target takes several requests at once, and is held against a plain server that takes them singly.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from families.answers import CHAINS, SAMPLINGS, TREES, assert_computes_what_transformers_does
from families.servers import SMALL_POOL, drafter_of, target_of
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.verify.device import AS_GPU_VARIABLE
from support import tiny_models
from support.served import Served, at_once, eventually

STATE_EVERY = 64  # tokens, at which a recurrent state goes to the prefix cache
TRACKING = ("--mamba-track-interval", str(STATE_EVERY))
MIXED = ("--enable-mixed-chunk", "--chunked-prefill-size", "72")
EVERY_LAYER = f"{tiny_models.PROJECTIONS} embed_tokens lm_head"
PARAMS = (
    *SAMPLINGS,
    {"regex": "[a-z ]{200}"},
    {"repetition_penalty": 1.3, "min_new_tokens": 12, "stop_token_ids": list(range(3, 9000))},
)


def prompt_of(case, length):
    rng = random.Random(case)
    return [rng.randrange(100, 49000) for _ in range(length)]


def ask(server, case, **fields):
    """The answer with all that came with it, and its `meta_info`. Every other has the adapter."""
    if case % 2 and "--lora-paths" in server.flags:
        fields["lora_path"] = "own"
    params = PARAMS[case % len(PARAMS)]
    reply = server.generate(prompt_of(case, 45 + 11 * case), 24, fields, **params)
    meta = reply["meta_info"]
    states = meta.get("hidden_states")
    if fields.get("return_hidden_states") is True:
        states[0] = states[0][-1]  # SGLang returns only those of a prompt's last chunk
        assert len(states) == len(reply["output_ids"])
    return (reply["output_ids"], meta.get("output_token_logprobs"), states), meta


def accepted(meta):
    return meta.get("spec_num_correct_drafts", 0)


def from_mixed_steps(meta):
    """Each other token came from the prefill or from a round."""
    return meta["completion_tokens"] - 1 - meta.get("spec_verify_ct", 0) - accepted(meta)


def assert_answers_as_plain(target, signs, cases=range(6), **fields):
    """Tries until each of the `signs` has shown, with the adapter and without it."""
    expected = [ask(target.plain, case, **fields)[0] for case in cases]

    def have_shown():
        target.flush()
        answers, metas = zip(
            *at_once(lambda case: ask(target, case, **fields), cases, 3), strict=True
        )
        assert list(answers) == expected
        return all(any(map(sign, metas[odd::2])) for sign in signs for odd in (0, 1))

    eventually(have_shown)


def assert_goes_on_as_plain(target, texts):
    """Returns how much of each text the target had in its cache."""
    target.plain.flush()
    ours, plain = (
        [server.generate(text, 2, {"return_logprob": True})["meta_info"] for text in texts]
        for server in (target, target.plain)
    )
    for actual, expected in zip(ours, plain, strict=True):
        assert actual["output_token_logprobs"] == expected["output_token_logprobs"]
    return [meta["cached_tokens"] for meta in ours]


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    """It has room for one adapter, which drafts push out."""
    folder, link = tmp_path_factory.mktemp("drafter"), f"zmq://{HOST}:{free_port()}"
    model = tiny_models.qwen3(folder)
    adapter, changes = tiny_models.adapter_for(model, folder / "adapter", EVERY_LAYER)
    flags = ["--lora-paths", f"own={adapter}", "--max-loras-per-batch", "1"]
    with drafter_of(model, link, folder, *flags, "--spectre-draft-priority") as server:
        server.changes = changes
        yield server


@pytest.fixture(scope="class")
def target(request, drafter, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("target"), request.cls
    model, both, changes = kind.model(folder), [*kind.both], None
    if kind.adapted:
        adapter, changes = tiny_models.adapter_for(model, folder / "adapter", kind.adapted, rank=4)
        both += ["--lora-paths", f"own={adapter}"]
    env = {AS_GPU_VARIABLE: kind.as_gpu}
    with (
        Served(model, [*SMALL_POOL, *both], log=folder / "plain.log") as plain,
        target_of(model, drafter, folder, *both, *MIXED, *kind.flags, env=env) as server,
        server.settings(**CHAINS),
    ):
        plain.wait_ready()
        server.plain, server.changes = plain, changes
        yield server
        server.assert_nothing_leaked()
        assert not server.status()["counters"].get("errors")


class Launch:
    """`both` are flags for the plain server too. `adapted` are the layers that have an adapter."""

    both, flags, adapted, as_gpu = ("--enable-return-hidden-states",), (), None, None

    def test_the_last_hidden_state_is_returned_alone(self, target):
        def last_state(server, case):
            body = {"model": "base", "prompt": prompt_of(case, 80), "max_tokens": 4 + 3 * case}
            body |= {"temperature": 0, "return_hidden_states": "last"}
            return server.post("/v1/completions", body).json()["choices"][0]["hidden_states"]

        expected = [last_state(target.plain, case) for case in range(4)]
        assert len(expected[0]) == tiny_models.SHAPE["hidden_size"]
        assert at_once(lambda case: last_state(target, case), range(4), 3) == expected


class Combined(Launch):
    def test_it_computes_what_transformers_does(self, target):
        assert_computes_what_transformers_does(target)
        if self.adapted:
            assert_computes_what_transformers_does(target, target.changes, lora_path="own")
            with pytest.raises(AssertionError):
                assert_computes_what_transformers_does(target, lora_path="own")

    def test_drafts_change_no_logprob(self, target):
        with target.settings(**TREES):
            assert_answers_as_plain(target, [accepted], return_logprob=True)

    def test_drafts_and_mixed_chunks_change_no_hidden_state(self, target):
        assert_answers_as_plain(target, [accepted, from_mixed_steps], return_hidden_states=True)


class Recurrent(Combined):
    @pytest.mark.parametrize("state", ["on", "paused"])
    def test_a_next_turn_goes_on_from_the_right_cached_state(self, target, state):
        """The first turns end at a stop token, which is often in the middle of a verify's rows."""

        def first_turn(case):
            prompt = prompt_of(case, STATE_EVERY - 7)
            whole = target.plain.generate(prompt, 14)["output_ids"]
            answer = target.generate(prompt, 30, stop_token_ids=whole[-1:])["output_ids"]
            return [*prompt, *answer, 7, 8, 9]

        target.flush()
        with target.settings(state=state):
            texts = at_once(first_turn, range(4), 2)
        cached = assert_goes_on_as_plain(target, texts)
        assert max(cached) >= STATE_EVERY or (state == "on" and not self.as_gpu)

    def test_a_turn_that_ended_in_a_mixed_step_leaves_no_wrong_state(self, target):
        def ends_while_another_is_read():
            target.flush()
            prompts = [prompt_of(0, 20), prompt_of(1, 400)]
            short, _ = target.generate(prompts, 2)
            assert_goes_on_as_plain(target, [[*prompts[0], *short["output_ids"], 7]])
            return from_mixed_steps(short["meta_info"])

        eventually(ends_while_another_is_read)


class Adapted(Recurrent):
    def test_an_adapter_that_does_not_fit_is_refused_as_it_is_loaded(self, target, tmp_path):
        """SGLang applies one to values only together with one to queries."""
        adapter, _ = tiny_models.adapter_for(target.model, tmp_path / "values", "v_proj", rank=4)
        response = target.as_admin("/load_lora_adapter", {"lora_name": "v", "lora_path": adapter})
        assert (response.status_code, "cannot apply the adapter v" in response.text) == (400, True)
        assert ask(target, 1)[0] == ask(target.plain, 1)[0]

    @pytest.mark.slow
    def test_adapters_come_and_go_while_others_decode(self, target, drafter):
        def swap(server):
            (adapter,) = (flag[4:] for flag in server.flags if flag.startswith("own="))
            server.admin("/load_lora_adapter", {"lora_name": "copy", "lora_path": adapter})
            answers = [ask(server, 0, lora_path=name)[0] for name in ("copy", "own")]
            server.admin("/unload_lora_adapter", {"lora_name": "copy"})
            assert answers[0] == answers[1]

        with ThreadPoolExecutor(1) as pool:
            others = pool.submit(at_once, lambda case: ask(target, case)[0], range(6), 2)
            while not others.done():
                swap(drafter)
                swap(target)
        assert others.result() == [ask(target.plain, case)[0] for case in range(6)]


class TestQwen35WithAnAdapterAsOnAGpu(Adapted):
    """With the overlap scheduler, SGLang caches states that it has saved along the way."""

    model, as_gpu = staticmethod(tiny_models.qwen3_5), "1"
    adapted, flags = f"{tiny_models.PROJECTIONS} out_proj", TRACKING

    def test_a_drafter_drafts_while_its_users_use_an_adapter(self, target, drafter):
        assert_computes_what_transformers_does(drafter, drafter.changes, lora_path="own")
        drafter.flush()
        alone, _ = ask(drafter, 1, return_logprob=True)

        def both_are_served():
            with ThreadPoolExecutor(1) as pool:
                drafted = pool.submit(ask, target, 0)
                while not drafted.done():
                    assert ask(drafter, 1, return_logprob=True)[0] == alone
            return accepted(drafted.result()[1])

        eventually(both_are_served)


@pytest.mark.slow
class TestQwen3Next(Adapted):
    """Without it, SGLang caches the state that a request has ended with."""

    model = staticmethod(tiny_models.qwen3_next)
    adapted = "q_proj k_proj v_proj o_proj in_proj_qkvz out_proj embed_tokens lm_head"


@pytest.mark.slow
class TestQwen3NextWithLazyStatesOnTwoRanks(Recurrent):
    model, as_gpu = staticmethod(tiny_models.qwen3_next), "1"
    both = (*Combined.both, "--tp-size", "2")
    flags = (*TRACKING, "--mamba-radix-cache-strategy", "extra_buffer_lazy")


@pytest.mark.slow
class TestTreesWithAnAdapterOnTwoRanks(Combined):
    model, as_gpu = staticmethod(tiny_models.qwen3), "1"
    both, adapted = (*Combined.both, "--tp-size", "2"), EVERY_LAYER


@pytest.mark.slow
class TestOnlyLastHiddenStates(Launch):
    model = staticmethod(tiny_models.qwen3)
    both = ("--return-hidden-states-mode", "last")
