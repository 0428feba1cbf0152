import asyncio
import pickle
import pickletools
import threading
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.managers.io_struct import GenerateReqInput

from sglang_spec.config.options import Options
from sglang_spec.srt.http import prediction, validation
from sglang_spec.srt.options import attach

TEXT = list(range(100, 140))


def count_accepted(predicted, answer):
    own = prediction.PredictedText("prediction", "")
    own.ids.extend(predicted)
    return own.count_accepted(answer)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([*TEXT, 2], 40),
        (TEXT[:10], 10),
        ([*TEXT[:10], 1, 2, *TEXT[10:]], 40),
        ([*TEXT[:10], 1, *TEXT[15:]], 35),
        (TEXT[20:] + TEXT[:20], 40),
        (TEXT[:10] * 3, 10),
        (TEXT[::-1], 0),
        (TEXT[:1], 1),
        ([], 0),
    ],
    ids=["same", "cut", "inserted", "replaced", "moved", "repeated", "unrelated", "short", "empty"],
)
def test_the_tokens_that_came_in_runs_are_counted_once(answer, expected):
    assert count_accepted(TEXT, answer) == expected


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.integers(0, 2), max_size=30)] * 2)
def test_no_more_are_accepted_than_either_text_has(predicted, answer):
    assert 0 <= count_accepted(predicted, answer) <= min(len(predicted), len(answer))
    assert count_accepted(predicted, predicted) == len(predicted)


def test_long_repetitive_texts_are_counted():
    """An alignment that compares each place with each would not end."""
    assert count_accepted([1, 2] * 60_000, [1, 2] * 50_000 + [3]) == 100_000


def test_a_long_one_is_read_once_for_all_samples_and_tokenized_beside_the_streams(monkeypatch):
    length, samples, threads, read = 50_000, 2 * 32, [], []

    def encode(text, **_):
        threads.append(threading.current_thread())
        return [1000 + place % 999 for place in range(len(text))]

    def runs(tokens, size, stock=prediction._runs):
        read.append(len(tokens))
        return stock(tokens, size)

    monkeypatch.setattr(prediction, "_runs", runs)
    manager = types.SimpleNamespace(
        tokenizer=types.SimpleNamespace(encode=encode),
        model_config=types.SimpleNamespace(context_len=length, vocab_size=2000),
        server_args=types.SimpleNamespace(),
        preferred_sampling_params=None,
    )
    attach(manager.server_args, Options(role="target"))

    def tokenized(_manager, obj):
        return types.SimpleNamespace(sampling_params=types.SimpleNamespace(**obj.sampling_params))

    async def generate(_manager, obj, _request):
        obj.normalize_batch_and_arguments()
        for sample in (obj[place % 2] for place in range(samples)):
            sent = prediction.attach(tokenized, manager, sample).sampling_params.custom_params
            yield sent[prediction.IDS_FIELD], prediction.counts_of(sample, [1000, 1001, 1002, 7])

    async def ask():
        params = {"n": samples // 2, "custom_params": {"spectre_prediction": "天" * length}}
        obj = GenerateReqInput(text=["a", "b"], sampling_params=[params, params])
        return [output async for output in validation.check_request(generate, manager, obj)]

    results = asyncio.run(ask())
    assert [meta["accepted_prediction_tokens"] for _, meta in results] == [3] * samples
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    assert sum(read) <= 2 * (length + 4 * samples)
    # It goes to the scheduler as a prompt does: in one piece, and not a number at a time.
    assert len(list(pickletools.genops(pickle.dumps(results[0][0])))) < 50
    assert not prediction._in_use
