"""In a target's HTTP process: tokenizes the text that a client expects, and says how much came."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec

from sglang_spec.srt.http.responses import amended

Original = Callable[..., Any]

TEXT_FIELD, IDS_FIELD = "spectre_prediction", "spectre_prediction_ids"
# A longer text is refused unread, since tokenizing it would hold up the other requests.
MAX_CHARACTERS_PER_TOKEN = 16
# Unrelated texts have many single tokens and pairs in common.
MIN_RUN = 3


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_TextPart]


def tokenize(manager: Any, each: list[dict[str, Any]], body: dict[str, Any]) -> None:
    """Leaves token ids in the `custom_params` of `each` prompt that has a prediction."""
    shared = _encode(manager, "prediction", _text_of(body.get("prediction")))
    for params in each:
        text = (params.get("custom_params") or {}).pop(TEXT_FIELD, None)
        if not isinstance(text, str | None):
            raise ValueError(f"custom_params.{TEXT_FIELD}: it must be text.")
        if ids := shared if text is None else _encode(manager, f"custom_params.{TEXT_FIELD}", text):
            params["custom_params"] = (params.get("custom_params") or {}) | {IDS_FIELD: ids}


def _text_of(field: object) -> str:
    if field is None:
        return ""
    try:
        content = msgspec.convert(field, _Prediction).content
    except msgspec.ValidationError:
        raise ValueError(
            'prediction: it must be {"type": "content", "content": ...}, with a string or a list '
            'of {"type": "text", "text": ...} as its content.'
        ) from None
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _encode(manager: Any, name: str, text: str) -> list[int]:
    if not text:
        return []
    limit = manager.model_config.context_len
    if len(text) > (most := limit * MAX_CHARACTERS_PER_TOKEN):
        raise ValueError(f"{name}: it has {len(text)} characters, and the limit is {most}.")
    ids = manager.tokenizer.encode(text, add_special_tokens=False)
    if len(ids) > limit:
        raise ValueError(f"{name}: it has {len(ids)} tokens, and the context holds {limit}.")
    # Some tokenizers have added tokens that the model lacks.
    return [token for token in ids if token < manager.model_config.vocab_size]


def count_accepted(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """The prediction's tokens that the answer has too, in runs of MIN_RUN. Takes linear time."""
    size = min(MIN_RUN, len(prediction), len(answer))

    def runs(tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        return zip(*(tokens[shift:] for shift in range(size)), strict=False)

    unused, places = Counter(runs(prediction)), set[int]()
    for start, run in enumerate(runs(answer)):
        if unused[run]:
            unused[run] -= 1
            places.update(range(start, start + size))
    # Runs that overlap in the prediction can lie apart in the answer.
    return (Counter(answer[place] for place in places) & Counter(prediction)).total()


def add_to_meta_info(
    original: Original, manager: Any, obj: Any, request: Any = None, **kwargs: Any
) -> Any:
    """For each sample of a request. Their sums are kept with the HTTP request, if there is one."""
    outputs = original(manager, obj, request, **kwargs)
    if not (prediction := (obj.sampling_params.get("custom_params") or {}).get(IDS_FIELD)):
        return outputs
    sums = Counter[str]()
    if request is not None:
        if not hasattr(request.state, "spectre_usage"):
            request.state.spectre_usage = sums
        sums = request.state.spectre_usage
    state = kwargs.get("state") or manager.rid_to_state[obj.rid]
    return _counted(outputs, prediction, state, sums)


async def _counted(
    outputs: Any, prediction: list[int], state: Any, sums: Counter[str]
) -> AsyncIterator[Any]:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            meta = output["meta_info"]
            # With n > 1, SGLang first caches the prompt by a request for no tokens.
            if meta.get("finish_reason") and meta.get("completion_tokens"):
                accepted = count_accepted(prediction, state.output_ids)
                counts = {
                    "accepted_prediction_tokens": accepted,
                    "rejected_prediction_tokens": len(prediction) - accepted,
                }
                meta.update(counts)
                sums.update(counts)
            yield output


async def add_to_usage(original: Original, serving: Any, body: Any, request: Any) -> Any:
    response = await original(serving, body, request)
    if (sums := getattr(getattr(request, "state", None), "spectre_usage", None)) is None:
        return response

    def amend(message: dict[str, Any]) -> dict[str, Any]:
        if sums and (usage := message.get("usage")):
            details = usage.get("completion_tokens_details") or {}
            usage["completion_tokens_details"] = {**details, **sums}
        return message

    return amended(response, amend, '"usage":{')
