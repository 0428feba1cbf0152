"""SGLang's own records of requests: `--log-requests` in JSON, and `--export-metrics-to-file`.

They hold a request as the scheduler got it, on whichever route it came: the prompt with its chat
template applied, and the sampling parameters with any grammar. So each becomes a request to
/generate, with its answer and its time beside it.
"""

import contextlib
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from sglang_spec.cli import chat
from sglang_spec.cli.chat import NotReplayable
from sglang_spec.cli.records import HOW_TO_LOG, Located, seconds

_OPENAI, _RECEIVED, _FINISHED = "request.received.openai", "request.received", "request.finished"
_PROMPT = ("text", "input_ids")
_COPIED = ("cache_salt", "extra_key", "lora_path")
_MEDIA = ("image_data", "video_data", "audio_data", "input_embeds", "modalities")
_WARM_UP = "The capital city of France is"  # which a server asks itself as it starts
_CUT_AT = 1024  # level 2 leaves so many items on either side of "..."
_SOME_DATE = 1e9
_MOST_AWAITED = 256


class _Output(msgspec.Struct):
    text: str | None = None
    output_ids: list[int | str] | None = None
    meta_info: dict[str, Any] = {}


class _Event(msgspec.Struct):
    event: str
    obj: dict[str, Any]
    out: _Output | None = None
    timestamp: Any = None
    headers: dict[str, Any] = {}
    multimodal: Any = None

    @property
    def meta(self) -> dict[str, Any]:
        return self.out.meta_info if self.out else {}

    @property
    def finish(self) -> dict[str, Any]:
        finish = self.meta.get("finish_reason")
        return finish if isinstance(finish, dict) else {}

    @property
    def sampling(self) -> dict[str, Any]:
        sampling = self.obj.get("sampling_params")
        return sampling if isinstance(sampling, dict) else {}


def requests(records: Iterable[Located]) -> Iterator[Located]:
    """Gives each logged request once, in the order in which they came. Other records pass."""
    as_sent: list[tuple[int, _Event]] = []
    latest: dict[object, tuple[int, _Event, Any]] = {}
    seen: Counter[object] = Counter()
    predictions = _Predictions()
    for line, record in records:
        if (event := _event(record)) is None:
            yield line, record
        elif isinstance(event, NotReplayable):
            yield line, event
        elif event.event == _OPENAI:
            predictions.expect(event.obj)
            if not latest:
                as_sent.append((line, event))
        else:
            for one in filter(_is_a_clients, _split(event)):
                key = _identity(one, seen)
                first_line, earlier, time = latest.get(key, (line, one, _arrival(one)))
                one.obj["prediction"] = earlier.obj.get("prediction") or predictions.take(one.obj)
                # An exported record of the same request lacks its answer and its headers.
                latest[key] = first_line, earlier if _has_more(earlier, one) else one, time
    if not latest:  # someone has picked out the lines of OpenAI's routes
        for line, event in as_sent:
            yield line, event.obj | {"headers": event.headers, "timestamp": event.timestamp}
    has_answers = any(event.out for _, event, _ in latest.values())
    # The exported record of a stream may have a time only on a clock that starts anywhere.
    clocks = ((time, _uptime(event)) for _, event, time in latest.values())
    start = next((time - uptime for time, uptime in clocks if time and uptime), _SOME_DATE)
    for line, event, time in latest.values():
        try:
            # The server may have refused it, and would then refuse the replay too.
            if (has_answers and not event.out) or event.finish.get("status_code"):
                raise NotReplayable("were refused or never answered")
            uptime = _uptime(event)
            yield line, _request(event) | {"timestamp": time or (uptime and start + uptime)}
        except NotReplayable as reason:
            yield line, reason


def _event(record: Any) -> _Event | NotReplayable | None:
    if not isinstance(record, dict):
        return None
    if "request_parameters" in record:
        request = chat.nested(record["request_parameters"])
        meta = {key: value for key, value in record.items() if key != "request_parameters"}
        record = {"event": "exported", "obj": request, "out": {"meta_info": meta}}
    elif record.get("event") not in (_OPENAI, _RECEIVED, _FINISHED):
        return None
    try:
        return msgspec.convert(record, _Event)
    except msgspec.ValidationError:
        return NotReplayable("are not as SGLang wrote them")


def _has_more(earlier: _Event, later: _Event) -> bool:
    return earlier.event == _FINISHED and later.event != _FINISHED


def _split(event: _Event) -> Iterator[_Event]:
    """A batch is logged whole as it comes, and prompt by prompt as they are answered."""
    if not isinstance(rids := event.obj.get("rid"), list):
        yield event
        return
    lists = {key: value for key, value in event.obj.items() if isinstance(value, list)}
    for index in range(len(rids)):
        own = {key: value[index] if index < len(value) else None for key, value in lists.items()}
        yield msgspec.structs.replace(event, obj=event.obj | own)


def _is_a_clients(event: _Event) -> bool:
    """With `n` above 1, SGLang first caches the prompt by a request for no tokens."""
    return not (
        str(event.obj.get("rid")).startswith("HEALTH_CHECK")
        or (event.obj.get("text") == _WARM_UP and event.sampling.get("max_new_tokens") == 8)
        or event.finish.get("length") == 0
    )


def _identity(event: _Event, seen: Counter[object]) -> object:
    """The same for all records of one request. Clients may use a `rid` again."""
    name, samples = str(event.obj.get("rid")), event.sampling.get("n")
    if isinstance(samples, int) and samples > 1:  # each has a record, under a `rid` that changes
        name = repr((event.obj.get("input_ids") or event.obj.get("text"), event.sampling))
    else:
        samples = 1
    seen[event.event, name] += 1
    return name, (seen[event.event, name] - 1) // samples


def _arrival(event: _Event) -> float | None:
    if (exact := seconds(event.meta.get("request_received_ts"))) is not None:
        return exact
    logged = seconds(event.timestamp or event.meta.get("response_sent_to_client_ts"))
    return logged and logged - (seconds(event.meta.get("e2e_latency")) or 0)


def _uptime(event: _Event) -> float | None:
    return seconds(event.obj.get("received_time"))


def _request(event: _Event) -> dict[str, Any]:
    obj, sampling = event.obj, dict(event.sampling)
    prompt = {key: obj[key] for key in _PROMPT if obj.get(key) and not _is_cut(obj[key])}
    if event.multimodal or any(obj.get(key) for key in _MEDIA):
        raise NotReplayable(chat.NOT_TEXT)
    if obj.get("session_params"):
        raise NotReplayable(chat.NO_HISTORY)
    if not prompt or any(map(_is_cut, sampling.values())):
        raise NotReplayable(f"were logged without their whole prompt ({HOW_TO_LOG})")
    if sampling.get("max_new_tokens") == 0:
        raise NotReplayable(chat.NO_ANSWER)
    sampling.pop("watermark", None)  # the log hides its key
    custom = sampling.get("custom_params")
    request = prompt | {key: obj.get(key) for key in (*_COPIED, "prediction")}
    # A target logs only a key that it made for a prediction.
    if isinstance(custom, dict) and re.fullmatch("[0-9a-f]{32}", str(custom.get(chat.PREDICTION))):
        del custom[chat.PREDICTION]
        request["prediction_(unlogged)"] = None if request["prediction"] else True
    if sampling.get("max_new_tokens") is None:
        sampling["max_new_tokens"] = event.meta.get("completion_tokens")
    request |= {"sampling_params": {"temperature": 1.0} | sampling, "headers": event.headers}
    return request | {"spectre": event.meta.get("spectre")} | _answer(event)


def _answer(event: _Event) -> dict[str, Any]:
    """Only a whole one: with --incremental-streaming-output, the log has just the last piece."""
    if not (out := event.out) or event.finish.get("type") == "abort":
        return {}
    if len(out.output_ids or ()) != event.meta.get("completion_tokens") or _is_cut(out.output_ids):
        return {}
    return {"response": None if _is_cut(out.text) else out.text, "output_ids": out.output_ids}


def _is_cut(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) == 2 * _CUT_AT + 3 and value[_CUT_AT:-_CUT_AT] == "..."
    return isinstance(value, list) and value[_CUT_AT:-_CUT_AT] == ["..."]


class _Predictions:
    """A prediction is only in the line of the OpenAI request, which has no `rid` to find it by.

    So it goes to the next request whose prompt holds the same last message.
    """

    def __init__(self) -> None:
        self._awaited: deque[tuple[str, Any]] = deque(maxlen=_MOST_AWAITED)

    def expect(self, body: dict[str, Any]) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            text = body.get("custom_params", {}).get(chat.PREDICTION)
            prediction = {"type": "content", "content": text} if text else body["prediction"]
            question = chat.content(body.get("prompt") or body["messages"][-1]["content"])
            self._awaited.append((question.strip(), prediction))

    def take(self, request: dict[str, Any]) -> Any:
        for awaited in self._awaited if isinstance(request.get("text"), str) else ():
            if awaited[0] in request["text"]:
                self._awaited.remove(awaited)
                return awaited[1]
        return None
