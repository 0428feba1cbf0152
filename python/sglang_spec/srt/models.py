"""Which kinds of model each role can serve."""

from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import Options


def is_recurrent(model_config: Any) -> bool:
    return mambaish_config(model_config) is not None


def require_rollback(model_config: Any, options: Options) -> None:
    """Both roles take tokens back. Recurrent layers allow that only for the chains of one step."""
    name, recurrent = model_config.model_path, is_recurrent(model_config)
    if recurrent and options.role == "draft":
        raise ConfigError(
            f"{name} has recurrent layers, whose state cannot be rolled back after a rejected "
            "draft. It can be a target, but a drafter needs attention in every layer."
        )
    if recurrent and options.parse != "off":
        raise ConfigError(
            f"{name} has recurrent layers, whose state cannot be cut back to the part of a draft "
            "that PARSE keeps: remove --spectre-parse."
        )
    if model_config.is_encoder_decoder:
        raise ConfigError(f"{name} is an encoder-decoder model; SPECTRE needs a decoder.")


def require_plain_kv(runner: Any) -> None:
    if runner.is_hybrid_swa:
        name = runner.model_config.model_path
        raise ConfigError(f"{name} has sliding-window layers: add --disable-hybrid-swa-memory.")
