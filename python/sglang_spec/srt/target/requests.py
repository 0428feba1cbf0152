"""From SGLang's request to the policies' own."""

import hashlib
from typing import Any

import msgspec
import numpy as np
from sglang.srt.runtime_context import get_exec

from sglang_spec.config.consent import Policy, stays_local
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.messages import MAX_COUNT, Sampling
from sglang_spec.srt.seeds import seed_of


def describe(req: Any, secret: bytes, policy: Policy) -> TargetReq:
    """`secret` keeps a drafter from learning the cache salts, beyond which ones are equal."""
    text = np.concatenate((req.origin_input_ids, np.array(req.output_ids, np.int64)))
    prompt_length, exclusion, sampling = len(req.origin_input_ids), _exclusion(req), None
    try:
        sampling = _sampling(req)
        if not 0 <= text.min() <= text.max() <= MAX_COUNT:
            raise ValueError("a token is out of range")
    except (ValueError, TypeError):
        exclusion = exclusion or "undescribable"
    cache_salt, local = getattr(req, "cache_salt", None), is_local(req, policy)
    return TargetReq(
        text.astype(np.int32),
        prompt_length,
        max_length=min(prompt_length + req.sampling_params.max_new_tokens, MAX_COUNT),
        sampling=sampling,
        salt=_digest(secret, req.extra_key, cache_salt),
        exclusion=exclusion,
        is_local=local,
        # Drafters are told what is being verified, so local answers have a memory of their own.
        scope=1 + _digest(secret, req.extra_key, cache_salt, req.lora_id, "local" * local),
        is_salted=bool(cache_salt),
        prediction=_prediction(req),
        has_adapter=req.lora_id is not None,
    )


def is_local(req: Any, policy: Policy) -> bool:
    return stays_local((req.sampling_params.custom_params or {}).get("spectre"), policy)


def _digest(secret: bytes, *names: str | None) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), key=secret, digest_size=7).digest())


def _prediction(req: Any) -> Array | None:
    custom = req.sampling_params.custom_params
    if not (isinstance(custom, dict) and custom.get("spectre_prediction_ids")):
        return None
    tokens = np.array(custom["spectre_prediction_ids"], np.int64)
    # A tokenizer may know tokens that its model does not.
    known: Array = tokens[(tokens >= 0) & (tokens < req.vocab_size)]
    return known


def _sampling(req: Any) -> Sampling | None:
    """Held to the protocol's bounds here, for a drafter would end the link over them."""
    params = req.sampling_params
    if params.top_k <= 1:
        return None
    temperature, top_k = min(max(params.temperature, 1e-6), 1e6), min(params.top_k, MAX_COUNT)
    return msgspec.convert((seed_of(req), temperature, top_k, params.top_p, params.min_p), Sampling)


def _exclusion(req: Any) -> str | None:
    custom = req.sampling_params.custom_params
    reasons = {
        "opt_out": isinstance(custom, dict) and custom.get("spectre") in (False, "off"),
        "multimodal": req.multimodal_inputs is not None or req.input_embeds is not None,
        "logit_processor": req.custom_logit_processor is not None,
        "routed_experts": req.return_routed_experts,
        # Its grammars cannot take a token back.
        "grammar": req.grammar is not None and get_exec().kernel.grammar_backend == "outlines",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
