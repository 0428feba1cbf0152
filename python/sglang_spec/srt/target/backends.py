"""Which verify steps this server's attention backend can express."""

import dataclasses
from typing import Any

from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_schedule, get_spec

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.cost import CASCADE_WIDTH
from sglang_spec.srt.cpu.platform import ATTENTION_BACKEND
from sglang_spec.srt.models import has_extra_inputs, is_recurrent
from sglang_spec.srt.releases.current import is_gfx95_supported, require_mlp_sync
from sglang_spec.srt.step.plans import is_flash_attention

_MASKED = ("flashinfer", "triton", "aiter")
_CAUSAL = ("fa3", "fa4", "trtllm_mha", "trtllm_mla", "cutedsl_mla", "flashmla", "dsa", "nsa")
# SGLang's least default chunk. A verify has about half as many rows at most.
_ROUTED_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Abilities:
    trees: bool
    needs_mask: bool  # one that spans the cached tokens too, even for a chain
    ragged: bool = False  # a step may have any number of rows
    packs: bool = False  # only attention cares whose rows are whose. See `staging.py`.
    fixed_width: bool = True  # it is made for one width of step, so others need their own
    tree_width: int = 1  # narrower steps take only chains. Above 1, the others are cascades.


def verify_backend(runner: Any) -> str:
    if get_spec().speculative_attention_mode == "decode":
        return str(runner.decode_attention_backend_str)
    return str(runner.prefill_attention_backend_str)


def require_verifier(name: str) -> None:
    if name not in (ATTENTION_BACKEND, *_MASKED, *_CAUSAL):
        raise ConfigError(
            f"The attention backend {name} cannot verify drafts. On a GPU use "
            "--attention-backend flashinfer or fa3. On a CPU leave that flag out; "
            "latent-attention models cannot be targets there."
        )


def require_same_results(verifier: str) -> None:
    """Refuses the options under which a verify would not give what a decode step gives."""
    if verifier == "flashinfer" and get_model().kv_cache_dtype == "nvfp4":
        raise ConfigError(
            "FlashInfer unpacks nvfp4 KV only for a prefill, so a verify would read stale KV: "
            "use another --kv-cache-dtype."
        )
    is_routed = get_exec().features.enable_return_routed_experts
    if is_routed and get_schedule().chunked_prefill_size < _ROUTED_ROWS:
        raise ConfigError(
            f"--enable-return-routed-experts needs a --chunked-prefill-size of {_ROUTED_ROWS} or "
            "more on a target, since SGLang has room for the experts of only so many rows."
        )


def abilities_of(runner: Any) -> Abilities:
    name = verify_backend(runner)
    # Adapters, recurrent layers and ranks that exchange tokens in each layer all count the rows as
    # requests times one width. SGLang sets recurrent layers up for chains, as `topk` is 1.
    recurrent = is_recurrent(runner.model_config)
    padded = require_mlp_sync() or recurrent or runner.lora_manager is not None
    if name == ATTENTION_BACKEND:
        return Abilities(not recurrent, needs_mask=False, ragged=not padded, fixed_width=recurrent)
    require_verifier(name)
    if name == "flashinfer" and runner.sliding_window_size:
        raise ConfigError(
            "With sliding-window layers, SGLang's FlashInfer backend verifies against the first "
            "tokens instead of the last: use --attention-backend fa3 or triton."
        )
    # Latent attention ignores the mask, a window counts rows instead of depths, KV that is split
    # by position cannot be moved, and AMD's verify kernels take each draft for a chain.
    is_split = get_parallel().attn_dcp_size > 1
    chains_only = recurrent or runner.use_mla_backend or runner.sliding_window_size
    chains_only = chains_only or is_split
    chains_only = chains_only or name == "aiter" or is_gfx95_supported()
    # Routed experts are kept by KV slot, and would stay behind when a tree's KV is moved.
    chains_only = chains_only or get_exec().features.enable_return_routed_experts
    masked, packs = name in _MASKED, not (padded or is_split)
    if name == "fa3" and packs and not chains_only and _can_cascade(runner):
        return Abilities(True, needs_mask=False, packs=True, tree_width=CASCADE_WIDTH)
    return Abilities(masked and not chains_only, needs_mask=masked, packs=packs)


def _can_cascade(runner: Any) -> bool:
    """In a cascade each row attends to the text, and then to its ancestors as a request of its own.

    That has no place for the scales of quantized KV, and adds up in another order than a decode.
    """
    is_exact = get_exec().deterministic.enable_deterministic_inference
    is_unusual = is_exact or runner.kv_cache_dtype != runner.dtype or has_extra_inputs(runner)
    is_wide = get_spec().speculative_num_draft_tokens >= CASCADE_WIDTH
    backend = runner.attn_backend
    return (
        is_wide
        and not is_unusual
        and is_flash_attention(backend)
        and not backend.has_local_attention
    )
