"""In the HTTP process: gives each value of a request its type and bounds, or refuses the request.

SGLang's scheduler trusts what it is sent, and an error there ends the server. A ValueError here is
a 400. Its message names the field and never quotes the value, which may be a prompt.
"""

import asyncio
import contextlib
import copy
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Annotated, Any

import msgspec
import pydantic
from msgspec import Meta
from msgspec.structs import fields
from sglang.srt.managers.io_struct import GenerateReqInput, SessionParams
from sglang.srt.sampling.sampling_params import TOP_K_ALL, SamplingParams
from sglang.srt.utils.field_validators import validate_optional_list_i64_1d_2d

from sglang_spec.config.parse import FIELD
from sglang_spec.srt.http import account, custom_params, prediction, salts
from sglang_spec.srt.http.bodies import body_of, route_of
from sglang_spec.srt.http.opt_outs import doubts_about, words_around
from sglang_spec.srt.options import options_of

Original = Callable[..., Any]

MAX_SAMPLES = 4096
# With these a logit stays finite in float32, after its bias, a penalty and the temperature.
MAX_BIAS, MIN_REPETITION_PENALTY, MAX_TEMPERATURE = 1e20, 1e-6, 1e20

# SGLang declares these types, but not every route enforces them. It does check the other bounds.
_REQUEST = pydantic.TypeAdapter(GenerateReqInput)
_SESSION = {field.name: field.type for field in fields(SessionParams)}
_DERIVED = "stop_strs stop_regex_strs stop_str_max_len stop_regex_max_len is_normalized"
_SAMPLING = {f.name: f.type for f in fields(SamplingParams) if f.name not in _DERIVED.split()} | {
    "n": Annotated[int, Meta(ge=1, le=MAX_SAMPLES)],
    "temperature": Annotated[float, Meta(le=MAX_TEMPERATURE)],
    "repetition_penalty": Annotated[float, Meta(ge=MIN_REPETITION_PENALTY)],
    "stop_token_ids": list[int | None],
    "logit_bias": dict[int, Annotated[float, Meta(le=MAX_BIAS)]],
    "custom_params": dict[str, Any],
    "watermark": Any,
}
# These may be lists only in a batch.
_PER_PROMPT = """rid sampling_params return_logprob logprob_start_len top_logprobs_num lora_path
    return_sampling_mask sampling_logprobs_mode return_hidden_states custom_logit_processor
    bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key decode_tp_size"""
# SGLang's own code fills these in, and so it checks nothing of them.
_INTERNAL = """lora_id http_worker_ipc positional_embed_overrides multi_item_delimiter_indices
    token_indices_to_pool need_wait_for_mm_inputs num_items_assigned encoder_urls"""


def check_contract(original: Callable[[Any], str | None], body: Any) -> str | None:
    """`/generate`'s own check of the JSON. Only a body that fails it is read again, by fields."""
    if (error := original(body)) is None or not isinstance(body, dict):
        return error
    parts = []
    for name, value in body.items():
        each = value if isinstance(value, list) else [value]
        if name == "sampling_params" and all(isinstance(own, dict) for own in each):
            parts += [(key, {name: {key: v}}) for own in each for key, v in own.items()]
        else:
            parts.append((name, {name: value}))
    errors = ((name, original(_whole_numbers(part))) for name, part in parts)
    return next((f"{name}: {error}" for name, error in errors if error), None)


async def read_json(original: Original, request: Any) -> Any:
    if isinstance(body := await original(request), dict):
        _make_ids_whole(body)
    return body


def _make_ids_whole(given: dict[str, Any]) -> None:
    """SGLang checks these at a glance, and so takes only integers."""
    try:
        validate_optional_list_i64_1d_2d(given.get("input_ids"))
    except ValueError:
        given["input_ids"] = _whole_numbers(given["input_ids"])


def _whole_numbers(value: Any, depth: int = 4) -> Any:
    """No number of the contract lies deeper than `depth`."""
    if depth and isinstance(value, list):
        return [_whole_numbers(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {name: _whole_numbers(item, depth - 1) for name, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_request(original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
    if not isinstance(obj, GenerateReqInput):
        return original(manager, obj, request)
    with _refusing(obj):
        _check_fields(obj, body := body_of(request))
        salts.settle(obj, request, body)
        is_batch = isinstance(params := obj.sampling_params or {}, list)
        each = [_sampling(own) for own in (params if is_batch else [params])]
        # In a list, each prompt's parameters speak for that prompt alone.
        words = words_around(request, _without_sampling(body) if is_batch else body)
        defaults = manager.preferred_sampling_params or {}
        options = options_of(manager.server_args)
        words, has_parse = words | doubts_about(request, options), options.parse != "off"
        for own in each:
            custom_params.normalize(own, body, defaults, words | custom_params.refusals_in(own))
            if has_parse and route_of(request) not in account.ROUTES:
                # This route's response has no place to say that it is not exact.
                own["custom_params"] = (own.get("custom_params") or {}) | {FIELD: False}
        predictions = prediction.take(manager, each, body)
        obj.sampling_params = each if is_batch else each[0]
        _check_lists(obj)
    outputs = original(manager, obj, request)
    return _once_tokenized(manager, obj, predictions, outputs) if predictions else outputs


async def _once_tokenized(
    manager: Any, obj: Any, predictions: list[prediction.PredictedText], outputs: Any
) -> AsyncIterator[Any]:
    """The `predictions` live as long as this does."""
    async with contextlib.aclosing(outputs):
        with _refusing(obj):
            for own in predictions:
                await asyncio.to_thread(own.tokenize, manager)  # or every stream would stand still
        async for output in outputs:
            yield output


@contextlib.contextmanager
def _refusing(obj: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        obj.is_single, obj.rid = False, []  # a stream's clean-up reads these
        raise


def _without_sampling(body: dict[str, Any]) -> dict[str, Any]:
    return body | {"sampling_params": None, "parameters": None}  # the latter is Vertex's


def _check_fields(obj: Any, body: dict[str, Any]) -> None:
    given = {name: value for name, value in vars(obj).items() if value is not None}
    for name in _INTERNAL.split():
        if name in given and (name in body or "instances" in body):  # the latter is Vertex's
            raise ValueError(f"{name}: only SGLang itself may set it.")
    _make_ids_whole(given)
    try:
        vars(obj).update(vars(_REQUEST.validate_python(given)))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']}.") from None
    if obj.text == []:
        raise ValueError("text: the batch is empty.")
    if obj.input_embeds is not None and not (obj.input_embeds and all(obj.input_embeds)):
        raise ValueError("input_embeds: it is empty.")
    if obj.session_params:
        obj.session_params = _typed(obj.session_params, _SESSION, "session_params.")


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    params = _typed(given, _SAMPLING)
    if params.get("n", 1) is None:
        params["n"] = 1
    if top_k := params.get("top_k"):
        params["top_k"] = min(top_k, TOP_K_ALL)
    if bias := params.get("logit_bias"):
        params["logit_bias"] = {str(token): max(b, -MAX_BIAS) for token, b in bias.items()}
    patterns = params.get("stop_regex") or []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError):
            raise ValueError("stop_regex: it is not a regular expression.") from None
    return params


def _check_lists(obj: Any) -> None:
    """Refuses a list where one value belongs, and one that is too short for its batch."""
    whole = copy.copy(obj)  # normalizing twice would repeat the samples
    whole.normalize_batch_and_arguments()
    if not whole.is_single and whole.input_ids and not isinstance(whole.input_ids[0], list):
        raise ValueError("input_ids: a batch needs a list of them for each prompt.")
    names = _PER_PROMPT.split() if whole.is_single else vars(whole)
    for name in names:
        value = getattr(whole, name)
        if not isinstance(value, list) or (name == "modalities" and not value):
            continue
        if whole.is_single or len(value) < len(whole.rid):
            raise ValueError(f"{name}: a list needs a batch, and one value for each prompt.")


def check_prompt(
    original: Original, manager: Any, obj: Any, input_ids: list[int] | None, **kwargs: Any
) -> None:
    """For each prompt of a request, once it is tokenized: what depends on the model."""
    config = manager.model_config
    in_vocabulary = Meta(ge=0, lt=config.vocab_size)
    session = getattr(obj, "session_params", None) or {}
    if obj.input_embeds is not None:
        width = Meta(min_length=config.hidden_size, max_length=config.hidden_size)
        _convert("input_embeds", obj.input_embeds, list[Annotated[list[float], width]])
    elif not input_ids and not session.get("id"):  # a session may hold the whole prompt
        raise ValueError("text, input_ids: the prompt is empty.")
    elif not (manager.mm_processor and obj.contains_mm_input()):  # a placeholder can be any id
        _convert("input_ids", input_ids, list[Annotated[int, in_vocabulary]])
    overrides = obj.positional_embed_overrides
    if overrides is not None and overrides.embeds.shape[1:] != (config.hidden_size,):
        raise ValueError(f"embed_overrides: each must have {config.hidden_size} values.")
    if isinstance(obj, GenerateReqInput):
        stops = obj.sampling_params.get("stop_token_ids") or []
        _convert("stop_token_ids", stops, list[Annotated[int, in_vocabulary] | None])
        if obj.sampling_params.get("min_new_tokens"):
            _require_a_token(manager, stops)
        _convert("top_logprobs_num", obj.top_logprobs_num, Annotated[int, in_vocabulary])
        _convert("logprob_start_len", obj.logprob_start_len, Annotated[int, Meta(ge=-1)])
        # Only now, since an audio model's processor takes keys of its own from the parameters.
        _require_known("sampling_params", obj.sampling_params, _SAMPLING)
        _require_known("session_params", session, _SESSION)
        if manager.enable_metrics:
            _require_known(
                "custom_labels", obj.custom_labels or {}, manager.metrics_collector.labels
            )
    original(manager, obj, input_ids, **kwargs)


def _require_a_token(manager: Any, stops: list[int | None]) -> None:
    config, tokenizer = manager.model_config, manager.tokenizer
    ends = {getattr(tokenizer, "eos_token_id", None), *(config.hf_eos_token_id or ())}
    ends.update(stops, getattr(tokenizer, "additional_stop_token_ids", None) or ())
    if len(ends - {None}) >= config.vocab_size:
        raise ValueError("min_new_tokens: stop_token_ids leaves it no token to go on with.")


def _require_known(name: str, given: dict[str, Any], known: dict[str, Any]) -> None:
    if unknown := given.keys() - known:
        raise ValueError(f"{name}: this server knows no {min(unknown)!r}.")


def _typed(given: dict[str, Any], kinds: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A null stays, for SGLang to put its default there."""
    return {
        name: None if value is None else _convert(prefix + name, value, kinds.get(name, Any))
        for name, value in given.items()
    }


def _convert(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}.") from None
