"""The general entry point, which SGLang calls in each of its processes."""

import sys

from sglang_spec.config.declare import ConfigError
from sglang_spec.srt import register
from sglang_spec.srt.releases import version


def load() -> None:
    try:
        register.require(["always"], "every")
    except ConfigError as error:
        # SGLang swallows a plugin's Exception, which suits only a launch that does not need us.
        if any("--spectre-" in word or word.upper().endswith("SPECTRE") for word in sys.argv):
            raise SystemExit(f"{error} This is sglang {version.installed()}.") from None
        raise
