"""SGLang's own detokenizer, fed one text in random blocks of tokens."""

import asyncio
import copy
import functools
import random
import types

import pytest
from sglang.srt.entrypoints.openai import serving_chat
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from transformers import AutoTokenizer

from sglang_spec.cli import models
from sglang_spec.srt.http import stream
from sglang_spec.srt.releases import version
from sglang_spec.srt.sampling.streaming import hold_back_stops, never_resend
from support import surface
from support.served import SMALL

TEXT = "今天天气很好，我们去公园散步吧。🍎🍌 naïve 🍇天气"  # noqa: RUF001
STOCK = DetokenizerManager._decode_batch_token_id_output


@pytest.fixture(scope="module")
def manager():
    models.download(SMALL)
    manager = DetokenizerManager.__new__(DetokenizerManager)
    manager.tokenizer = AutoTokenizer.from_pretrained(SMALL)
    manager.vocab_size, manager.decode_status = len(manager.tokenizer), {}
    manager.disable_tokenizer_batch_decode = True
    return manager


def decoder(manager, decode):
    """A function from a request's next tokens, and why it ends, to their text."""
    settings = {"skip_special_tokens": True, "spaces_between_special_tokens": True}
    settings["no_stop_trim"] = False

    def output(**fields):
        return types.SimpleNamespace(rids=["request"], **{k: [v] for k, v in fields.items()})

    if version.release() == "0.5.23":
        settings |= {"decoded_texts": "", "read_offsets": 0}
        return lambda ids, end: decode(
            manager, output(decode_ids=ids, finished_reasons=end, **settings)
        )[0]
    from sglang.srt.managers.incremental_detokenize import DetokenizeState, DetokenizeStateTable

    manager.detokenize_state_table = DetokenizeStateTable(1)
    state = DetokenizeState([], 0, 0, types.SimpleNamespace(**settings))

    def text_of(ids, end):
        state.decode_ids += ids
        return decode(manager, output(finished_reasons=end), [state])[0]

    return text_of


def blocks(manager, decode, ids, seed, most=4):
    """Yields each block's tokens, the text that it brings, and whether it is the last."""
    rng, text_of = random.Random(seed), decoder(manager, decode)
    while ids:
        count = rng.randint(1, most)
        block, ids = ids[:count], ids[count:]
        yield block, text_of(block, None if ids else {"type": "length"}), not ids


def streamed(manager, decode, seed):
    ids = manager.tokenizer.encode(TEXT)
    return "".join(text for _, text, _ in blocks(manager, decode, ids, seed))


def test_no_text_is_sent_twice(manager):
    ours = functools.partial(never_resend, STOCK)
    assert {streamed(manager, ours, seed) for seed in range(200)} == {TEXT}


def test_the_patch_is_still_needed(manager):
    assert {streamed(manager, STOCK, seed) for seed in range(200)} != {TEXT}


def outputs(manager, ids, params, serving, seed, most):
    """What the HTTP process has of an answer whose tokens came in blocks of up to `most`.

    The ends of its blocks are held back as the scheduler does, and its text is SGLang's.
    """
    rng, text_of = random.Random(seed), decoder(manager, functools.partial(never_resend, STOCK))
    stops = types.SimpleNamespace(stop_strs=params.get("stop", []), stop_regex_strs=[])
    req = types.SimpleNamespace(
        sampling_params=stops, tail_str=lambda: manager.tokenizer.decode(ids[:count])
    )
    sent, count, text = 0, 0, ""
    while count < len(ids):
        count = min(len(ids), count + rng.randint(1, most))
        end = {"type": "length"} if count == len(ids) else None
        is_due = not sent or count - sent >= serving.stream_interval
        if end or (is_due and not hold_back_stops(None, req)):
            text += (new := text_of(ids[sent:count], end))
            first, shown = (sent, new) if serving.incremental_streaming_output else (0, text)
            meta = {
                "finish_reason": end,
                "completion_tokens": count,
                "reasoning_tokens": min(count, 9),
            }
            meta["output_token_logprobs"] = meta["output_top_logprobs"] = [*range(first, count)]
            meta["output_token_logprobs_length"] = sent = count
            yield {"text": shown, "output_ids": ids[first:count], "meta_info": meta}


def request_on(path, **state):
    scope = {"route": types.SimpleNamespace(path=path)}
    return types.SimpleNamespace(scope=scope, state=types.SimpleNamespace(**state))


def as_routes_get(manager, given, params, request):
    obj = types.SimpleNamespace(stream=True, sampling_params=params)
    owner = types.SimpleNamespace(tokenizer=manager.tokenizer, preferred_sampling_params=None)
    return stream.token_by_token(lambda *_: given, owner, obj, request)


async def read(manager, given, params):
    async def source():
        for output in given:
            yield output

    split = as_routes_get(manager, source(), params, request_on("/a/route/of/the/future"))
    return [copy.deepcopy(output) async for output in split]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("params", "interval"),
    [({}, 1), ({"stop": ["天气不", "ve gone", "at: no"]}, 1), ({}, 3)],
    ids=str,
)
@pytest.mark.parametrize("text", [TEXT, "Repeat: 😀🎉😀🎉😀🎉 你好<|im_end|>世界, as we have said"])
def test_a_route_gets_the_outputs_of_plain_decoding(
    manager, monkeypatch, text, params, interval, incremental
):
    serving = types.SimpleNamespace(
        incremental_streaming_output=incremental, stream_interval=interval
    )
    monkeypatch.setattr(stream, "get_serving", lambda: serving)
    whole = manager.tokenizer.encode(text)
    for cut in range(4):  # an answer may end inside a character too
        ids = whole[: len(whole) - cut]
        plain = list(outputs(manager, ids, params, serving, 0, 1))
        for seed in range(12):
            given = outputs(manager, ids, params, serving, seed, (3, 6, 32)[seed % 3])
            assert asyncio.run(read(manager, given, params)) == plain


@pytest.mark.parametrize("request_", [None, request_on("/generate"), request_on("/v1/completions")])
def test_a_stream_that_only_joins_its_text_keeps_its_blocks(manager, request_):
    assert as_routes_get(manager, given := object(), {}, request_) is given


def test_so_does_a_chat_with_no_parser_and_no_logprobs(manager):
    serving = serving_chat.OpenAIServingChat.__new__(serving_chat.OpenAIServingChat)
    serving.reasoning_parser, serving.tool_call_parser = None, "hermes"
    serving._encoding_adapter = None

    def takes_blocks(**fields):
        request, body = request_on("/"), ChatCompletionRequest(model="m", messages=[], **fields)
        stream.spare_plain_chat(lambda *_: None, serving, None, body, request)
        return request.state.spectre_takes_blocks

    assert takes_blocks()
    assert not takes_blocks(logprobs=True)
    assert not takes_blocks(tools=surface.TOOLS)
