"""Tiny heads, and made-up answers for them to learn."""

import torch

from sglang_spec.dspark import checkpoint, start
from sglang_spec.dspark.config import HeadConfig, Notes
from sglang_spec.dspark.features import Sample

VOCABULARY, WIDTH, BLOCK, PROMPT = 96, 32, 4, 5
EMBEDDING = torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()


def config(**changes):
    fields = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 64}
    fields |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    fields |= {"head_dim": 16, "attention_bias": True, "rope_parameters": {"rope_theta": 1e4}}
    fields |= {"layer_types": ("full_attention",) * 2, "num_target_layers": 4}
    fields |= {"target_layer_ids": (0, 2), "block_size": BLOCK, "mask_token_id": VOCABULARY - 1}
    fields |= {"markov_rank": 8, "confidence_head_with_markov": True}
    return HeadConfig(**fields | changes)


def write_samples(folder, count):
    """Each text counts up in a step of its own, which only the hidden states tell."""
    for number in range(count):
        tokens = (7 * number + (1 + number % 2) * torch.arange(30)) % 40 + 10
        own, following = EMBEDDING[tokens[:-1]], EMBEDDING[tokens[1:]]
        step = EMBEDDING[number % 2].expand_as(own)
        sample = Sample(tokens, torch.tensor(PROMPT), torch.cat([own, 300 * step], 1), following)
        sample.save(folder / f"{number}.safetensors")
    return sorted(folder.glob("*.safetensors"))


def objective(files, *, scrambled=False, **changes):
    torch.manual_seed(0)
    vocabulary = start.common_tokens(files, VOCABULARY, 1000)
    made = start.new_objective(config(**changes), vocabulary, EMBEDDING, EMBEDDING, files)
    for weight in made.parameters() if scrambled else ():
        if weight.requires_grad:
            weight.data = (weight + torch.randn_like(weight) * 0.2).detach().bfloat16().float()
    start.hold_constant(made.head)
    return made


def save(made, folder):
    folder.mkdir(exist_ok=True)
    notes = Notes(target="org/large", vocabulary=tuple(made.head.vocabulary.tolist()))
    checkpoint.save(folder, made.weights(), made.head, EMBEDDING, notes)
    return folder
