"""SGLang's own detokenizer and chat stream, fed one text in random blocks of tokens."""

import asyncio
import functools
import json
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
from sglang_spec.srt.sampling.streaming import never_resend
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


async def chat(manager, generate, outputs, incremental):
    """The text and the logprob entries of each chunk. An entry is just its token's position."""
    serving = serving_chat.OpenAIServingChat.__new__(serving_chat.OpenAIServingChat)
    serving.reasoning_parser = serving.tool_call_parser = serving._encoding_adapter = None
    serving.tokenizer_manager = manager
    request = ChatCompletionRequest(model="m", messages=[], logprobs=True)
    dicts = "stream_offsets reasoning_parser_dict parser_dict has_tool_calls prompt_tokens"
    state = {name: {} for name in (*dicts.split(), "reasoning_tokens", "completion_tokens")}
    state |= {"index": 0, "request": request, "created": 0, "continuous_usage_stats": False}
    ids, text, chunks = [], "", []
    for block, delta, last in outputs:
        entries = list(range(len(ids), len(ids) + len(block)))
        ids, text = ids + block, text + delta
        content = (
            {"output_ids": block, "text": delta}
            if incremental
            else {"output_ids": ids, "text": text}
        )
        content["meta_info"] = {"id": "request", "completion_tokens": len(ids)}
        step = {"content": content, "choice_logprobs": {"content": entries}}
        async for chunk in generate(
            serving, finish_reason_type="length" if last else None, **step, **state
        ):
            (choice,) = json.loads(chunk.removeprefix("data: "))["choices"]
            chunks.append((choice["delta"]["content"], choice["logprobs"]["content"]))
    return chunks


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("text", [TEXT, "Repeat: 😀🎉😀🎉😀🎉 你好世界"])
def test_a_chat_streams_the_chunks_and_logprobs_of_plain_decoding(
    manager, monkeypatch, text, incremental
):
    settings = types.SimpleNamespace(incremental_streaming_output=incremental)
    for module in (serving_chat, stream):
        monkeypatch.setattr(module, "get_serving", lambda: settings)
    stock = serving_chat.OpenAIServingChat._generate_stream_content
    ours, decode = (
        functools.partial(stream.token_by_token, stock),
        functools.partial(never_resend, STOCK),
    )
    whole = manager.tokenizer.encode(text)
    for seed in range(100):
        ids = whole[: len(whole) - seed % 4]  # an answer may end inside a character too
        plain = asyncio.run(chat(manager, stock, blocks(manager, decode, ids, 0, 1), incremental))
        outputs = blocks(manager, decode, ids, seed, 6)
        assert asyncio.run(chat(manager, ours, outputs, incremental)) == plain
