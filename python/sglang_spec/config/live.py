"""The options that can change while a server runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sglang_spec.config.adapters import NEEDS_ADMIN
from sglang_spec.config.address import parse_addresses
from sglang_spec.config.consent import POLICIES
from sglang_spec.config.declare import ConfigError, number
from sglang_spec.config.options import FLAGS, MAX_NUM_STEPS, Options
from sglang_spec.config.values import text_of

LIVE = {
    "target": (
        "state",
        "remote",
        "drafters",
        "mode",
        "guesses",
        "lookup",
        "memory",
        "tree",
        "verify_budget",
        "prompt_keep",
        "num_steps",
    ),
    "draft": ("state", "tenant_slowdown", "draft_adapter"),
}


class NotPermitted(ConfigError):
    """The change could let others read prompts or answers, and anyone could have asked for it."""


def settings_of(options: Options) -> dict[str, object]:
    """As JSON can hold them, and as `changed` takes them."""
    values = {name: getattr(options, name) for name in LIVE[options.role or "draft"]}
    return {n: list(map(str, v)) if isinstance(v, tuple) else v for n, v in values.items()}


def changed(options: Options, settings: Mapping[str, object]) -> Options:
    """Raises ConfigError, and changes nothing, unless every setting is good."""
    names = LIVE[options.role or "draft"]
    if unknown := [name for name in settings if name not in names]:
        raise ConfigError(f"{unknown[0][:40]!r} cannot be set here; these can: {', '.join(names)}.")
    new = dataclasses.replace(options, **{n: _read(n, v, options) for n, v in settings.items()})
    if new.role == "draft" and new.state == "shadow":
        raise ConfigError("state: only a target can shadow; a drafter is on or paused.")
    is_looser = POLICIES.index(new.remote) > POLICIES.index(options.remote)
    if (is_looser or new.drafters != options.drafters) and not options.has_admin:
        raise NotPermitted(
            f"{'remote' if is_looser else 'drafters'}: this change could send prompts elsewhere, "
            "so it needs a server that was launched with --admin-api-key."
        )
    if new.draft_adapter and not options.has_admin:
        raise NotPermitted(f"draft_adapter {NEEDS_ADMIN}")
    if "drafters" in settings:
        options.access.validate("target", new.drafters)
    return new


def _read(name: str, value: object, options: Options) -> Any:
    flag = next((flag for flag in FLAGS if flag.name == name), None)
    steps = number(int, 1, min(MAX_NUM_STEPS, options.num_draft_tokens - 1))
    text = text_of(name, value, flag.metavar or "" if flag else "N")
    try:
        if name == "drafters":  # a launch has no use for an empty list
            return parse_addresses(text) if text else ()
        return flag.parse(text) if flag and flag.parse else steps(text)
    except ValueError as error:
        raise ConfigError(f"{name}: {str(error)[:200]}.") from None
