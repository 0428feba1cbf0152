"""What a model's configuration says about the bytes and the arithmetic of a step."""

import json
import math
import re
from typing import Any, NamedTuple

BITS = {"none": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4, "awq": 4, "gptq": 4}


class Architecture(NamedTuple):
    layers: int
    hidden_size: int
    head: int  # parameters of the output layer, which stay in 16 bits
    embedding: int  # parameters that are stored and not read: none if the head is tied to them
    dense: int  # all others that each token uses
    experts: int
    routed_share: float  # of the experts, that one token uses
    bits: int
    is_fp8: bool
    kv_heads: int
    kv_bytes: float  # of one head, for the mean token of a text
    takes_trees: bool

    def weight_bytes(self, expert_share: float = 1.0) -> float:
        return 2 * self.head + (self.dense + expert_share * self.experts) * self.bits / 8

    @classmethod
    def of(
        cls, config: Any, shapes: dict[str, tuple[int, ...]], quantization: str, context: float
    ) -> "Architecture":
        """`shapes` are of the weights by name, with the embedding and without the output layer."""
        experts = [shape for name, shape in shapes.items() if ".experts." in name and shape[2:]]
        head, in_experts = config.vocab_size * config.hidden_size, sum(map(math.prod, experts))
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        values = 2 * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        if latent := getattr(config, "kv_lora_rank", None):
            kv_heads, values = 1, latent + config.qk_rope_head_dim
        attended = _attended(config, context)
        return cls(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            head=head,
            embedding=0 if getattr(config, "tie_word_embeddings", False) else head,
            dense=sum(map(math.prod, shapes.values())) - head - in_experts,
            experts=in_experts,
            routed_share=min(1, config.num_experts_per_tok / experts[0][0]) if experts else 1.0,
            bits=BITS[quantization],
            is_fp8=quantization == "fp8",
            kv_heads=kv_heads,
            kv_bytes=2 * values * sum(attended),
            takes_trees=not (latent or getattr(config, "sliding_window", None)) and all(attended),
        )


def quantization_of(config: Any) -> str:
    """Each method gives its bits under a key of its own, or in the name of its number format."""
    if not (settings := getattr(config, "quantization_config", None)):
        return "none"
    text = json.dumps(settings).lower()
    if not (bits := re.findall(r'(?:bits": |fp)([48])\b', text)):
        raise ValueError("Its quantization is not one that we know: give --quantization.")
    return ("fp" if re.search(r'fp[48]|"type": "float"', text) else "int") + str(min(bits))


def _attended(config: Any, context: float) -> list[float]:
    """For each layer, the share of a text whose KV it reads. A recurrent one reads none."""
    window = min(1.0, (getattr(config, "sliding_window", None) or context) / context)
    usual = ["sliding_attention"] * config.num_hidden_layers
    shares = {"sliding_attention": window, "linear_attention": 0.0, "mlp": 0.0, "moe": 0.0}
    return [shares.get(kind, 1.0) for kind in getattr(config, "layer_types", None) or usual]
