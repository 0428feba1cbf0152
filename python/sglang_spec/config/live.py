"""The options that can change while a server runs."""

import dataclasses
from collections.abc import Mapping

from sglang_spec.config.declare import ConfigError, number
from sglang_spec.config.options import FLAGS, MAX_NUM_STEPS, Options

LIVE = {
    "target": (
        "state",
        "mode",
        "guesses",
        "lookup",
        "memory",
        "tree",
        "verify_budget",
        "prompt_keep",
        "num_steps",
    ),
    "draft": ("state", "tenant_slowdown"),
}


def settings_of(options: Options) -> dict[str, object]:
    return {name: getattr(options, name) for name in LIVE[options.role or "draft"]}


def changed(options: Options, settings: Mapping[str, object]) -> Options:
    """Raises ConfigError, and changes nothing, unless every setting is good."""
    names = LIVE[options.role or "draft"]
    parsers = {flag.name: flag.parse for flag in FLAGS if flag.parse}
    parsers["num_steps"] = number(int, 1, min(MAX_NUM_STEPS, options.num_draft_tokens - 1))
    values = {}
    for name, value in settings.items():
        if name not in names:
            raise ConfigError(f"{name[:40]!r} cannot be set here; these can: {', '.join(names)}.")
        try:
            values[name] = parsers[name](str(value)[:40])
        except ValueError as error:
            raise ConfigError(f"{name}: {error}.") from None
    if options.role == "draft" and values.get("state") == "shadow":
        raise ConfigError("state: only a target can shadow; a drafter is on or paused.")
    return dataclasses.replace(options, **values)
