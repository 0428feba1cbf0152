"""SGLang's options and routes that touch KV, lengths, streams or sampling, on both roles.

Each class gives its flags to a target, to its drafter and to a plain server. The plain one takes
the weights of the server under test, and the target gets drafts all the while.
"""

import base64
import contextlib
import functools
import io
import json
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from families.answers import CHAINS, TREES, ask, assert_drafts_change_nothing
from families.servers import SMALL_POOL, drafter_of, target_flags
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.srt.releases import version
from sglang_spec.verify.device import AS_GPU_VARIABLE
from support import plugins, surface, tiny_models
from support.served import NO_END, Served, at_once, eventually

pytestmark = pytest.mark.slow
PROMPT = list(range(500, 520))
LOGPROBS = {"return_logprob": True}
IS_OLDEST = version.release() == version.SUPPORTED[0]


@pytest.fixture(scope="class")
def servers(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("options"), request.cls
    large, small = kind.model(folder / "large", seed=3), kind.model(folder / "small", seed=1)
    flags = [*kind.parsers, *kind.flags.split()]
    env = {"OMP_NUM_THREADS": "1", AS_GPU_VARIABLE: "0"}
    env |= plugins.environment(folder, *kind.stand_ins)
    ours = env | {AS_GPU_VARIABLE: kind.as_gpu}
    ours |= plugins.environment(folder, "support.poison", *kind.stand_ins)
    drafter = drafter_of(small, f"zmq://{HOST}:{free_port()}", folder, *flags, env=ours)
    own = [*target_flags(drafter, folder), *flags, *kind.target_flags(folder)]
    target = Served(large, own, log=folder / "target.log", env=ours)
    plain = Served(large, [*SMALL_POOL, *flags], log=folder / "plain.log", env=env)
    with drafter, target, plain:
        for server in (drafter, target, plain):
            server.wait_ready()
        eventually(target.drafters_up)
        with target.settings(**CHAINS, memory="off"):
            yield types.SimpleNamespace(target=target, drafter=drafter, plain=plain)
        for server in (target, drafter):
            server.assert_nothing_leaked()
            assert not server.status()["counters"].get("errors")


@contextlib.contextmanager
def drafting(target):
    stop = threading.Event()

    def keep_asking():
        while not stop.is_set():
            target.generate(PROMPT, 40, **NO_END)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            stop.set()
        asking.result()


class Held:
    """A server, held against the plain one."""

    def __init__(self, servers, role):
        self.server, self.plain, self._target = vars(servers)[role], servers.plain, servers.target
        self.is_target = role == "target"
        self.plain.admin("/update_weights_from_disk", {"model_path": self.server.model})

    def same(self, ask, instead=None, is_drafted=True):
        """Returns the plain answer. `instead` asks our server in a way that must give the same."""
        expected = ask(self.plain)

        def compare():
            answer = (instead or ask)(self.server)
            assert answer == expected, surface.first_difference(answer, expected)

        with contextlib.nullcontext() if self.is_target else drafting(self._target):
            self._target.repeat_until(
                lambda risen: not is_drafted or risen["source_tokens.remote.accepted"], compare
            )
        return expected

    def same_despite(self, event):
        """The event comes in the middle of an answer. Returns that answer's `meta_info`."""
        metas = []

        def interrupted(server):
            with under_way(server) as rest:
                event(server)
                metas.append((last := rest())["meta_info"])
            return last["output_ids"]

        self.same(lambda plain: plain.generate(PROMPT, 200, **NO_END)["output_ids"], interrupted)
        return metas[-1]


@pytest.fixture(params=["target", "drafter"])
def held(request, servers):
    return Held(servers, request.param)


@pytest.fixture
def held_target(servers):
    return Held(servers, "target")


@contextlib.contextmanager
def under_way(server, tokens=200, **fields):
    """Yields once an answer has begun. What it yields reads the rest, and returns all of it."""
    params = {"max_new_tokens": tokens, "temperature": 0, **NO_END}
    body = {"input_ids": PROMPT, "sampling_params": params, "stream": True, **fields}
    with server.post("/generate", body, stream=True) as response:
        lines = response.iter_lines(chunk_size=None)
        events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        first = next(events)
        yield lambda: surface.accumulated(server, [first, *events])[-1]


def scored(answer):
    return answer["text"], answer["meta_info"]["output_token_logprobs"]


class Launch:
    model, as_gpu, flags, parsers = staticmethod(tiny_models.qwen3), "0", "", ()
    stand_ins = ()

    @staticmethod
    def target_flags(_folder):
        return []

    def test_drafts_are_accepted_and_change_nothing(self, held_target):
        held_target.same(lambda server: at_once(lambda case: ask(server, case)[0], range(12)))
        assert_drafts_change_nothing(held_target.server)


class WholeSurface(Launch):
    parsers = surface.FLAGS

    def test_random_requests_get_the_plain_answers(self, servers, held, request):
        """With streams, stops, grammars, penalties, logprobs and both parsers."""
        rng = random.Random(request.config.getoption("--seed"))
        cases = [surface.random_case(rng) for _ in range(30)]
        cases += [surface.scripted_chat(script, stream=True) for script in surface.SCRIPTS]

        def answer(server, case):
            """What is cached depends on the order in which the requests happen to arrive."""
            whole = surface.answer(server, case)
            if isinstance(whole, dict) and whole.get("usage"):
                whole["usage"].pop("prompt_tokens_details", None)
            return whole

        with servers.target.settings(**TREES):
            held.same(lambda server: at_once(functools.partial(answer, server), cases, 4))


class TestPrioritiesSessionsAndRoutes(WholeSurface):
    as_gpu = "1"
    flags = """--page-size 4 --max-total-tokens 768 --max-running-requests 2 --context-length 256
        --enable-priority-scheduling --default-priority-value 0 --retraction-policy priority
        --priority-scheduling-preemption-threshold 0 --radix-eviction-policy priority
        --enable-streaming-session --enable-session-radix-cache --allow-auto-truncate
        --incremental-streaming-output --strip-thinking-cache
        --enable-cache-report --return-input-ids --return-output-ids
        --stream-response-default-include-usage"""

    def test_an_urgent_request_preempts_others_and_changes_no_answer(self, held):
        retractions = []

        def preempted(server):
            with under_way(server) as first, under_way(server) as second:
                urgent = server.generate([7, 8], 20, {"priority": 9}, **NO_END)
                answers = [first(), second(), urgent]
            retractions.append(sum(answer["meta_info"]["num_retractions"] for answer in answers))
            return [answer["output_ids"] for answer in answers]

        def singly(plain):
            asks = ((PROMPT, 200), (PROMPT, 200), ([7, 8], 20))
            return [plain.generate(*each, **NO_END)["output_ids"] for each in asks]

        eventually(lambda: held.same(singly, preempted) and retractions[-1])

    @pytest.mark.parametrize("is_streaming", [True, False])
    def test_a_session_goes_on_as_on_a_plain_server(self, held, is_streaming):
        rng = random.Random(0)
        cases = [surface.random_conversation(rng, is_streaming) for _ in range(8)]
        # One at a time, as SGLang counts an open streaming session as a running request.
        held.same(lambda server: [surface.answer(server, case) for case in cases])

    def test_turns_may_share_a_session_id(self, held):
        def turns(server):
            fields = {"session_id": "one", **LOGPROBS}
            first = server.generate(PROMPT, 30, fields)
            second = server.generate([*PROMPT, *first["output_ids"], 7], 30, fields)
            server.admin("/close_session", {"session_id": "one"})
            return scored(first), scored(second)

        held.same(turns)

    @pytest.mark.parametrize("length", [300, 200])
    def test_a_prompt_and_its_answer_are_cut_to_the_context(self, held, length):
        def cut(server):
            answer = server.generate(list(range(500, 500 + length)), 200, LOGPROBS, ignore_eos=True)
            return scored(answer), answer["meta_info"]["finish_reason"]

        held.same(cut, is_drafted=length < 256)

    @pytest.mark.parametrize("thinks", [True, False])
    def test_the_prefix_cache_keeps_an_answer_unless_it_is_thinking(self, held, thinks):
        def cached(server):
            server.flush()
            first = server.generate(PROMPT, 30, {"require_reasoning": thinks}, **NO_END)
            second = server.generate([*PROMPT, *first["output_ids"], 7], 9, LOGPROBS)
            return scored(second), second["meta_info"]["cached_tokens"]

        assert held.same(cached)[1] == (20 if thinks else 48)

    def test_a_right_prediction_is_streamed_in_increments(self, held_target):
        body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0, "logprobs": 1, "model": "a"}
        text = held_target.plain.post("/v1/completions", body).json()["choices"][0]["text"]
        body |= {"stream": True, "stop": text[-20:-12]}

        def answer(server, **fields):
            return surface.answer(server, surface.Case("/v1/completions", body | fields))[0]

        predicted = {"custom_params": {"spectre_prediction": text}}
        with held_target.server.counting() as risen:
            held_target.same(answer, functools.partial(answer, **predicted), is_drafted=False)
        assert risen["source_tokens.prediction.accepted"] > 4

    @pytest.mark.parametrize("mode", ["in_place", "retract"])
    def test_a_pause_changes_no_answer(self, held, mode):
        def pause(server):
            server.admin("/pause_generation", {"mode": mode})
            server.admin("/continue_generation", {})

        eventually(lambda: held.same_despite(pause)["num_retractions"] == (mode == "retract"))

    def test_sleeping_changes_no_answer(self, held):
        def sleep(server):
            with server.asleep(weights=server.model):
                pass

        eventually(lambda: held.same_despite(sleep)["num_retractions"])

    @pytest.mark.parametrize(
        ("route", "body"),
        [("/pause_generation", {"mode": "abort"}), ("/abort_request", {"abort_all": True})],
    )
    def test_aborting_all_leaves_the_start_of_the_plain_answer(self, held, route, body):
        whole = held.plain.generate(PROMPT, 200, **NO_END)["output_ids"]

        def is_aborted():
            with under_way(held.server) as rest:
                held.server.admin(route, body)
                held.server.admin("/continue_generation", {})
                last = rest()
            assert last["output_ids"] == whole[: len(last["output_ids"])]
            return last["meta_info"]["finish_reason"]["type"] == "abort"

        eventually(is_aborted)
        held.same(lambda server: ask(server, 0)[0])

    def test_scoring_beside_an_answer_changes_neither(self, held):
        question = {"id": "a", "type": "yes_no", "question": "Is it blue?"}

        def scores(server):
            body = {"query": [5, 7], "items": [[8], [9, 10]], "label_token_ids": [5, 6]}
            decision = server.post("/v1/decisions", {"input": "The sky", "questions": [question]})
            assert server.get("/health_generate").ok
            return server.post("/v1/score", body).json()["scores"], decision.json()["answers"]

        expected, seen = scores(held.plain), []
        held.same_despite(lambda server: seen.append(scores(server)))
        assert seen == [expected] * len(seen)

    @pytest.mark.skipif(IS_OLDEST, reason="this SGLang has no such route")
    def test_a_checkpoint_of_the_process_is_refused(self, held):
        response = held.server.as_admin("/checkpoint/prepare")
        assert (response.ok, "connections to peers" in response.text) == (False, True)
        held.same(lambda server: ask(server, 0)[0])


class TestStrictThinkingAndSchedules(WholeSurface):
    flags = """--enable-strict-thinking --constrained-json-disable-any-whitespace
        --schedule-policy lpm --radix-eviction-policy lfu --prefill-max-requests 2
        --prefill-decode-interval 2 --min-free-slots-delay 2 --scheduler-recv-interval 4
        --max-queued-requests 32 --detokenizer-worker-num 2 --disable-tokenizer-batch-decode"""
    flags += "" if IS_OLDEST else " --max-running-requests-cap 4"

    @staticmethod
    def target_flags(folder):
        (folder / "target.yaml").write_text(
            "speculative-attention-mode: decode\nspectre-mode: auto"
        )
        return ["--config", str(folder / "target.yaml")]

    @pytest.mark.parametrize("params", [{}, {"regex": "[a-z ]{60}"}], ids=["free", "regex"])
    def test_thinking_ends_at_its_budget(self, held, params):
        def answers(server):
            fields = LOGPROBS | {"require_reasoning": True}
            budgets = [{"max_thinking_tokens": most} for most in (0, 4, 17)]
            return [
                scored(server.generate(PROMPT, 32, fields | b, **params)) for b in (*budgets, {})
            ]

        assert ["</think>" in text for text, _ in held.same(answers)] == [True, True, True, False]

    def test_each_detokenizer_streams_whole_characters(self, held_target):
        text = "🍎🍌🍇" * 4
        params = {"ebnf": f'root ::= "{text}"', "temperature": 0, "max_tokens": 60}
        body = {"model": "a", "prompt": PROMPT, "stream": True, **params}
        case = surface.Case(
            "/v1/completions", body | {"custom_params": {"spectre_prediction": text}}
        )
        with held_target.server.counting() as risen:
            answers = at_once(functools.partial(surface.answer, held_target.server), [case] * 8)
        assert [answer[0]["text"] for answer in answers] == [text] * 8
        assert risen["draft_tokens.accepted"] > 8


class TestLlguidanceWithNoPrefixCache(WholeSurface):
    flags = "--grammar-backend llguidance --disable-radix-cache --chunked-prefill-size -1"
    parsers = ("--tool-call-parser", "qwen")  # SGLang's reasoning parsers fail with llguidance

    @pytest.mark.parametrize("ignore_eos", [False, True])
    def test_a_grammar_ends_as_on_a_plain_server(self, held, ignore_eos):
        grammars = {"json_schema": json.dumps(surface.SCHEMA), "regex": "[a-z ]{80}"}

        def answer(server, name):
            params = {name: grammars[name], "ignore_eos": ignore_eos}
            return scored(server.generate(PROMPT, 60, LOGPROBS, **params))

        held.same(lambda server: [answer(server, name) for name in grammars])

    def test_embeddings_as_input_get_the_plain_answer_or_a_refusal(self, held):
        rng = random.Random(0)
        rows = [[rng.gauss() for _ in range(tiny_models.SHAPE["hidden_size"])] for _ in range(5)]
        body = {"input_embeds": rows, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}
        if held.is_target and not IS_OLDEST:
            with held.server.allowing_tracebacks():
                assert held.server.post("/generate", body).status_code == 400
        else:
            held.same(lambda s: s.post("/generate", body).json()["output_ids"], is_drafted=False)

    def test_a_target_refuses_beam_search(self, servers):
        body = {"input_ids": PROMPT, "sampling_params": {"beam_width": 4, "n": 2}}
        with servers.target.allowing_tracebacks():
            assert servers.target.post("/generate", body).status_code == 400

    def test_the_weight_checker_sees_an_update_restore_what_it_has_reset(self, held):
        def check(action):
            return held.server.admin("/weights_checker", {"action": action}).json()

        before = check("checksum")
        check("reset_tensors")
        assert check("checksum") != before
        held.server.admin("/update_weights_from_disk", {"model_path": held.server.model})
        assert check("checksum") == before
        held.same(lambda server: ask(server, 0)[0])


class TestExpertsMixedChunksAndOutlines(Launch):
    model, as_gpu = staticmethod(tiny_models.qwen3_moe), "1"
    flags = """--grammar-backend outlines --enable-mixed-chunk --chunked-prefill-size 72
        --enable-return-hidden-states --enable-custom-logit-processor"""

    def test_a_grammar_beside_drafted_requests_changes_no_answer(self, held):
        def answer(server, params):
            return scored(server.generate(PROMPT, 30, LOGPROBS, **params))

        kinds = [{}, {"regex": "[a-z ]{40}"}, {"frequency_penalty": 0.5}]
        held.same(lambda server: at_once(functools.partial(answer, server), kinds))

    def test_mixed_chunks_change_no_hidden_state(self, held):
        def states(server, case):
            prompt = list(range(500 + 200 * case, 545 + 230 * case))
            meta = server.generate(prompt, 24, {"return_hidden_states": True})["meta_info"]
            first, *others = meta["hidden_states"]
            # SGLang gives a state from a mixed step the form of a prompt's.
            return first[-1], [state if len(state) > 1 else state[0] for state in others]

        def together(server):
            server.flush()
            return at_once(functools.partial(states, server), range(6), 3)

        held.same(lambda plain: [states(plain, case) for case in range(6)], together)

    def test_a_custom_logit_processor_works_beside_drafted_requests(self, held):
        from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

        banned = held.plain.generate(PROMPT, 30)["output_ids"][3:6]

        def answer(server, is_processed):
            processor = {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()}
            fields, custom = (processor, {"token_ids": banned}) if is_processed else ({}, None)
            return server.generate(PROMPT, 30, fields, custom_params=custom)["output_ids"]

        free, processed = held.same(lambda s: at_once(functools.partial(answer, s), (False, True)))
        assert set(banned) <= set(free) - set(processed)


class TestHiCache(Launch):
    as_gpu, stand_ins = "1", ("support.host_cache",)
    flags = """--enable-hierarchical-cache --hicache-io-backend direct --hicache-ratio 8
        --hicache-mem-layout layer_first --page-size 4 --max-total-tokens 512
        --enable-fp32-lm-head --enable-dynamic-batch-tokenizer --sampling-defaults openai"""

    def test_kv_that_comes_back_from_the_host_was_written(self, held):
        """The first turns end at each place in a page, and often in the middle of a verify."""
        prompts = [[100 + case, *PROMPT] for case in range(4)]
        wholes = [held.plain.generate(prompt, 40, **NO_END)["output_ids"] for prompt in prompts]

        def turns(server):
            server.flush()
            for case, (prompt, whole) in enumerate(zip(prompts, wholes, strict=True)):
                server.generate(prompt, 40, stop_token_ids=[whole[20 + case]], **NO_END)
            for other in range(4):  # these push the first turns out of the pool
                server.generate([200 + other] * 250, 1)
            pairs = zip(prompts, wholes, strict=True)
            answers = [server.generate(prompt + whole, 4, LOGPROBS) for prompt, whole in pairs]
            for answer in answers:
                assert answer["meta_info"]["cached_tokens_details"]["host"] > len(PROMPT) + 4
            return [scored(answer) for answer in answers]

        held.same(turns)


class TestImagesAndIntervals(Launch):
    model, flags = staticmethod(tiny_models.qwen3_vl), "--stream-interval 3"

    def test_a_stream_in_intervals_ends_at_its_stop(self, held):
        body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0, "model": "a"}
        text = held.plain.post("/v1/completions", body).json()["choices"][0]["text"]
        case = surface.Case("/v1/completions", body | {"stream": True, "stop": text[-20:-12]})
        assert held.same(lambda server: surface.answer(server, case))[0]["finish_reason"] == "stop"

    def test_an_image_beside_drafted_requests_changes_no_answer(self, held):
        marks = [tiny_models.VISION_TOKENS[m] for m in ("vision_start", "image", "vision_end")]

        def answer(server, colour):
            if colour is None:
                return scored(server.generate(PROMPT, 40, LOGPROBS))
            Image.new("RGB", (64, 96), colour).save(file := io.BytesIO(), "PNG")
            image = {"image_data": base64.b64encode(file.getvalue()).decode()}
            return scored(server.generate([*marks, *PROMPT], 12, LOGPROBS | image))

        # SGLang keeps the embeddings of an image, also when the plain server takes other weights.
        colours = ("red", "blue", None) if held.is_target else ("green", "yellow", None)
        one, other, _ = held.same(
            lambda server: at_once(functools.partial(answer, server), colours)
        )
        assert one != other
