"""The shape of a new head, and the effort spent on it."""

import argparse
import dataclasses
from typing import Any

from sglang_spec.dspark.config import HeadConfig


@dataclasses.dataclass(frozen=True)
class Size:
    """Each field is also an option. A width of 0 stands for the target's."""

    layers: int
    block_size: int
    intermediate_size: int
    heads: int
    markov_rank: int
    vocabulary: int
    anchors: int
    batch_size: int
    epochs: float
    learning_rate: float

    def changed_by(self, args: argparse.Namespace) -> "Size":
        given = {name: value for name in vars(self) if (value := getattr(args, name)) is not None}
        return dataclasses.replace(self, **given)


SIZES = {
    "paper": Size(5, 7, 0, 0, 256, 32000, 512, 4, 10, 6e-4),
    "small": Size(1, 5, 1024, 8, 128, 3000, 32, 4, 6, 2e-3),
}


def spread_layers(count: int) -> tuple[int, ...]:
    """Five of the target's layers, from the second to the last but two, as DeepSpec takes them."""
    first, last = min(1, count - 2), max(count - 3, min(1, count - 2))
    return tuple(sorted({first + round(i * (last - first) / 4) for i in range(5)}))


def head_config(size: Size, target: Any, layers: tuple[int, ...]) -> HeadConfig:
    heads = size.heads or target.num_attention_heads
    rope = getattr(target, "rope_parameters", None) or {}
    head_dim = getattr(target, "head_dim", None) or target.hidden_size // target.num_attention_heads
    return HeadConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=size.intermediate_size or target.intermediate_size,
        num_hidden_layers=size.layers,
        num_attention_heads=heads,
        num_key_value_heads=size.heads or getattr(target, "num_key_value_heads", heads),
        head_dim=head_dim,
        attention_bias=True,  # with it, heads can start out attending by position
        max_position_embeddings=target.max_position_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": rope.get("rope_theta", 1e6)},
        layer_types=("full_attention",) * size.layers,
        num_target_layers=target.num_hidden_layers,
        target_layer_ids=layers,
        block_size=size.block_size,
        mask_token_id=target.vocab_size - 1,
        num_anchors=size.anchors,
        markov_rank=size.markov_rank,
        confidence_head_with_markov=size.markov_rank > 0,
    )
