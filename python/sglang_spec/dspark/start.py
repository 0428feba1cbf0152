"""A head before its first step."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from sglang_spec.dspark.config import HeadConfig
from sglang_spec.dspark.features import Sample
from sglang_spec.dspark.model import Attention, Head
from sglang_spec.dspark.objective import Objective

_SCALE_SAMPLES = 32
_NEAR_FREQUENCIES, _NEAR_STRENGTH = 8, 2.0


def common_tokens(files: Sequence[Path], vocab_size: int, most: int) -> Tensor:
    """The tokens that the answers use most. A short list makes training and drafting cheap."""
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for sample in map(Sample.load, files):
        counts += sample.tokens[int(sample.prompt_length) :].bincount(minlength=vocab_size)
    ranked = counts.argsort(descending=True, stable=True)
    return ranked[: min(most, int(counts.count_nonzero()))].sort().values


@torch.no_grad()
def new_objective(
    config: HeadConfig, vocabulary: Tensor, embedding: Tensor, output: Tensor, files: Sequence[Path]
) -> Objective:
    """`embedding` and `output` are the target's, [vocabulary, hidden], and stay as they are."""
    head = Head(config, vocabulary)
    head.embed_tokens = nn.Embedding.from_pretrained(embedding)
    head.lm_head.weight.copy_(output[vocabulary])
    samples = [Sample.load(file) for file in files[:_SCALE_SAMPLES]]
    features = torch.cat([s.features[int(s.prompt_length) - 1 :] for s in samples]).float()
    final = torch.cat([s.final[int(s.prompt_length) - 1 :] for s in samples]).float()
    # Without the signs, a tied embedding makes a new head certain that its input comes again.
    head.norm.weight.normal_().sign_().mul_(final.std(0).median())
    for name, weight in head.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "markov_w2.weight", "bias")):
            weight.zero_()
    for attention in head.attentions():
        _look_nearby(attention, config, head.frequencies(vocabulary.device))
    hold_constant(head)
    return Objective(head, features.square().mean(0).clamp(min=1e-8).rsqrt())


def _look_nearby(attention: Attention, config: HeadConfig, frequencies: Tensor) -> None:
    """Half of the heads start on the token before their own, which else takes long to learn."""
    half, count = config.head_dim // 2, min(_NEAR_FREQUENCIES, config.head_dim // 2)
    near = (config.num_key_value_heads + 1) // 2
    queries = attention.q_proj.bias.view(config.num_key_value_heads, -1, config.head_dim)[:near]
    attention.k_proj.bias.view(-1, config.head_dim)[:near, :count] = _NEAR_STRENGTH
    queries[..., :count] = _NEAR_STRENGTH * frequencies[:count].cos()
    queries[..., half : half + count] = -_NEAR_STRENGTH * frequencies[:count].sin()


@torch.no_grad()
def hold_constant(head: Head) -> None:
    """See `checkpoint.save` for what this column is for."""
    if head.markov_head:
        head.get_parameter("markov_head.markov_w1.weight")[:, -1] = 1
