"""Which kinds of model each role can serve, and what some of them need."""

from collections.abc import Callable
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_serving

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.options import Options
from sglang_spec.srt.swap import swapped


def is_recurrent(model_config: Any) -> bool:
    return mambaish_config(model_config) is not None


def has_extra_inputs(runner: Any) -> bool:
    """SGLang makes more inputs of its steps from their tokens or their lengths."""
    return bool(runner.model_config.model_is_mrope or runner.ngram_embedding_manager.enabled)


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
    if recurrent and get_serving().enable_streaming_session:
        raise ConfigError(
            f"{name} has recurrent layers, whose state after a verify can lie past the end of a "
            "turn, where a session would go on from it: remove --enable-streaming-session."
        )
    if model_config.is_encoder_decoder:
        raise ConfigError(f"{name} is an encoder-decoder model; SPECTRE needs a decoder.")


def require_plain_kv(runner: Any) -> None:
    if runner.is_hybrid_swa:
        name = runner.model_config.model_path
        raise ConfigError(f"{name} has sliding-window layers: add --disable-hybrid-swa-memory.")


def place_rows(
    original: Callable[..., None], forward: Any, runner: Any, batch: Any, **kwargs: Any
) -> None:
    """For positions in three dimensions. SGLang shifts each request's by what its images take up.

    So each row passes for a request, or all of them for one if there is no image.
    """
    positions, images = batch.spec_info.positions, [None]
    if any(batch.multimodal_inputs):
        pairs = zip(batch.multimodal_inputs, batch.spec_info.counts, strict=False)
        images = [own for own, count in pairs for _ in range(count)]
        images += [None] * (len(positions) - len(images))  # a graph's spare rows
    lengths = positions[: len(images)]  # only their number is read
    with swapped(forward, seq_lens=lengths), swapped(batch, multimodal_inputs=images):
        original(forward, runner, batch, **kwargs)
