"""Our options, which travel to SGLang's processes inside its own."""

from typing import Any

from sglang_spec.config.options import Options

_NONE_GIVEN = Options()


def attach(server_args: Any, options: Options) -> None:
    """ServerArgs drops unknown fields, but pickles a private attribute to its child processes."""
    server_args._spectre_options = options


def options_of(server_args: Any) -> Options:
    options: Options = getattr(server_args, "_spectre_options", _NONE_GIVEN)
    return options
