"""In a target's HTTP process: tokenizes the text that a client expects, and says how much came."""

import uuid
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from sglang.srt.environ import envs

from sglang_spec.srt.options import options_of

Original = Callable[..., Any]

TEXT_FIELD, IDS_FIELD = "spectre_prediction", "spectre_prediction_ids"
COUNTS = ("accepted_prediction_tokens", "rejected_prediction_tokens")
# A longer text is refused unread, since tokenizing it would take much time and memory.
MAX_CHARACTERS_PER_TOKEN = 16
# Unrelated texts have many single tokens and pairs in common.
MIN_RUN = 3


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_TextPart]


class PredictedText:
    """One for all the prompts and samples that share it, so that none repeats work on its text.

    A request's `custom_params` have only its `key`, since SGLang copies, checks and logs those.
    """

    def __init__(self, field: str, text: str) -> None:
        self.key, self.ids = uuid.uuid4().hex, array("i")
        self._field, self._text = field, text
        self._runs: dict[int, Counter[tuple[int, ...]]] = {}
        _in_use[self.key] = self

    def tokenize(self, manager: Any) -> None:
        limit, size = manager.model_config.context_len, manager.model_config.vocab_size
        if (length := len(self._text)) > (most := limit * MAX_CHARACTERS_PER_TOKEN):
            raise ValueError(f"{self._field}: it has {length} characters, and the limit is {most}.")
        ids = manager.tokenizer.encode(self._text, add_special_tokens=False)
        if len(ids) > limit:
            raise ValueError(
                f"{self._field}: it has {len(ids)} tokens, and the context holds {limit}."
            )
        # Some tokenizers have added tokens that the model lacks.
        self.ids.extend(token for token in ids if token < size)

    def count_accepted(self, answer: Sequence[int]) -> int:
        """Its tokens that the answer has too, in runs of MIN_RUN."""
        size = min(MIN_RUN, len(self.ids), len(answer))
        own, used, places = self._counted(size), Counter[tuple[int, ...]](), set[int]()
        for start, run in enumerate(_runs(answer, size)):
            if used[run] < own[run]:
                used[run] += 1
                places.update(range(start, start + size))
        # Runs that overlap in the prediction can lie apart in the answer.
        return (Counter(_runs([answer[place] for place in places], 1)) & self._counted(1)).total()

    def _counted(self, size: int) -> Counter[tuple[int, ...]]:
        if size not in self._runs:
            self._runs[size] = Counter(_runs(self.ids, size))
        return self._runs[size]


_in_use: weakref.WeakValueDictionary[str, PredictedText] = weakref.WeakValueDictionary()


def _runs(tokens: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    return zip(*(tokens[shift:] for shift in range(size)), strict=False)


def take(manager: Any, each: list[dict[str, Any]], body: dict[str, Any]) -> list[PredictedText]:
    """Takes the text out of `each` prompt's parameters. The caller keeps the result alive."""
    texts = [(params.get("custom_params") or {}).pop(TEXT_FIELD, None) for params in each]
    if options_of(manager.server_args).role != "target":
        return []
    shared = "prediction", _text_of(body.get("prediction"))
    predictions: dict[str, PredictedText] = {}
    for params, own in zip(each, texts, strict=True):
        field, text = shared if own is None else (f"custom_params.{TEXT_FIELD}", own)
        if not isinstance(text, str):
            raise ValueError(f"{field}: it must be text.")
        if text:
            key = predictions.setdefault(text, PredictedText(field, text)).key
            params["custom_params"] = (params.get("custom_params") or {}) | {TEXT_FIELD: key}
    return list(predictions.values())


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


def _prediction_of(obj: Any) -> PredictedText | None:
    key = (obj.sampling_params.get("custom_params") or {}).get(TEXT_FIELD)
    return _in_use.get(key) if isinstance(key, str) else None


def attach(original: Original, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    tokenized = original(manager, obj, *args, **kwargs)
    if prediction := _prediction_of(obj):
        # Each sample takes a copy to the scheduler. An array goes in one piece, but only by pickle.
        ids = prediction.ids if envs.SGLANG_USE_PICKLE_IPC.get() else prediction.ids.tolist()
        params = tokenized.sampling_params
        params.custom_params = params.custom_params | {IDS_FIELD: ids}
    return tokenized


def counts_of(obj: Any, answer: Sequence[int]) -> dict[str, int]:
    """For each sample. With n > 1, SGLang first caches the prompt by one that has no answer."""
    if not (answer and (prediction := _prediction_of(obj))):
        return {}
    accepted = prediction.count_accepted(answer)
    return dict(zip(COUNTS, (accepted, len(prediction.ids) - accepted), strict=True))
