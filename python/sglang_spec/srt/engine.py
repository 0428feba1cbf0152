"""`sglang_spec.Engine`."""

import argparse
from typing import Any

import msgspec
from sglang.srt.entrypoints import engine
from sglang.srt.server_args import ServerArgs

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import ALGORITHM, FLAGS, add_flags
from sglang_spec.config.values import take_flags
from sglang_spec.srt.http import settings
from sglang_spec.srt.options import options_of


def _server_args(**keywords: Any) -> Any:
    """Goes the way of a command line, so that the checks and their errors are the same."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_flags(parser)
    try:
        ours = parser.parse_args(take_flags(keywords, FLAGS))
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from None
    ours.spectre_is_engine = True
    if ours.spectre_role:
        keywords.setdefault("speculative_algorithm", ALGORITHM)
    vars(ours).update(msgspec.structs.asdict(ServerArgs(**keywords)))
    return ServerArgs.from_cli_args(ours)


class Engine(engine.Engine):
    """`sglang.Engine`, which also takes each `--spectre-` flag as a keyword.

    `spectre_role` implies `speculative_algorithm="SPECTRE"`. Options that would stop a server's
    launch raise ValueError.
    """

    server_args_class = staticmethod(_server_args)

    def __init__(self, **keywords: Any) -> None:
        if "server_args" in keywords and take_flags(dict(keywords), FLAGS):
            raise ConfigError("Give server_args or the spectre_ keywords, not both.")
        try:
            super().__init__(**keywords)
        except SystemExit as stop:
            # Our hooks end a launch with one line, which would end the caller's program too.
            raise (
                stop.__context__ if isinstance(stop.__context__, ConfigError) else stop
            ) from None

    def spectre(self, **changes: Any) -> dict[str, Any]:
        """Changes live settings as `POST /spectre` does, if any are given. Returns the status."""
        manager = self.tokenizer_manager
        if options_of(manager.server_args).role is None:
            raise ConfigError("This engine has no spectre_role.")
        if changes:
            self.loop.run_until_complete(settings.change(manager, changes))
        status: dict[str, Any] = self.loop.run_until_complete(settings.status(manager))
        return status
