"""In a drafter's HTTP process: keeps the adapters that draft from its own users.

Such an adapter has learnt from a target's answers, and could repeat them.
"""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

from sglang.srt.runtime_context import get_lora

from sglang_spec.config.adapters import PREFIX, names_in
from sglang_spec.config.declare import ConfigError
from sglang_spec.srt.releases.current import most_adapters

Original = Callable[..., Any]

_named: set[str] = set()  # at any time since the launch
_is_owners_call: ContextVar[bool] = ContextVar("is_owners_call", default=False)


def _is_hidden(name: object) -> bool:
    return name in _named or str(name).startswith(PREFIX)


def admit_at_launch(setting: str) -> None:
    _admit(names_in(setting), [ref.lora_name for ref in get_lora().lora_paths or ()])


def admit(manager: Any, setting: str) -> None:
    """Call before the scheduler is told."""
    names = names_in(setting)
    if manager.server_args.tokenizer_worker_num > 1 and not all(map(_is_hidden, names)):
        raise ConfigError(
            "draft_adapter: the other tokenizer workers would go on offering it to users. Name it "
            f"at the launch, or give it a name that begins with {PREFIX}."
        )
    _admit(names, manager.lora_registry._registry)


def _admit(names: set[str], loaded: Collection[str]) -> None:
    if missing := names - set(loaded):
        raise ConfigError(
            f"the draft adapter {min(missing)[:100]!r} is not loaded: give it to --lora-paths, or "
            "to /load_lora_adapter."
        )
    if names and len(names) >= most_adapters():
        raise ConfigError(
            f"raise --max-loras-per-batch to {len(names) + 1}: a step may have each draft adapter, "
            "and the base weights."
        )
    if names and get_lora().enable_lora_overlap_loading:
        raise ConfigError("a draft adapter cannot go with --enable-lora-overlap-loading.")
    _named.update(names)


def list_for_users(original: Original, registry: Any) -> Any:
    adapters = original(registry)
    return {n: ref for n, ref in adapters.items() if _is_owners_call.get() or not _is_hidden(n)}


async def as_owner(original: Original, *args: Any, **kwargs: Any) -> Any:
    token = _is_owners_call.set(True)
    try:
        return await original(*args, **kwargs)
    finally:
        _is_owners_call.reset(token)


async def refuse_hidden(original: Original, manager: Any, obj: Any) -> None:
    """Like an unknown one, for which SGLang's own refusal would list every name."""
    known = manager.lora_ref_cache
    for name in filter(None, [obj.lora_path] if isinstance(obj.lora_path, str) else obj.lora_path):
        if _is_hidden(name) or (name not in known and any(map(_is_hidden, known))):
            raise ValueError("lora_path: this server offers no such adapter. See /v1/models.")
    await original(manager, obj)
