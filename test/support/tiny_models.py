"""Small models with random weights, of families that are too large to test with real ones.

All have the same embedding and output head, and layers that only disturb what those predict. So
any one drafts for any other with some success, and yet every token depends on its context.
"""

import torch
import transformers

from sglang_spec.cli.train import sizes
from sglang_spec.cli.train.target import TargetModel
from sglang_spec.dspark import checkpoint
from sglang_spec.dspark.config import Notes
from sglang_spec.dspark.model import Head

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS, EXPERTS_PER_TOKEN = 32, 2
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # the least that FlashInfer has kernels for
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}


def qwen3(folder, seed=1, tokenizer=None, **shape):
    return _save(transformers.Qwen3Config(**SHAPE | shape), folder, seed, tokenizer)


def qwen3_moe(folder, seed=2):
    config = transformers.Qwen3MoeConfig(
        **SHAPE,
        num_experts=EXPERTS,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        moe_intermediate_size=256,
        norm_topk_prob=True,
    )
    return _save(config, folder, seed)


def recurrent(folder):
    """Qwen3-Next, whose linear attention has a state. It has no weights, as none are reached."""
    config = transformers.Qwen3NextConfig(**SHAPE | {"num_hidden_layers": 4})
    config.architectures = ["Qwen3NextForCausalLM"]
    config.save_pretrained(folder)
    return str(folder)


def _save(config, folder, seed, tokenizer=None):
    model = transformers.AutoModelForCausalLM.from_config(config)
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            in_layer = ".layers." in name
            spread = weight.shape[-1] ** -0.5
            if "embed_tokens" in name:
                spread = 1.0
            elif "lm_head" in name:
                spread *= 4  # so that sampling, too, has favourites
            elif "o_proj" in name or "down_proj" in name:
                spread *= 0.15
            values = torch.randn(weight.shape, generator=own if in_layer else shared)
            weight.data.copy_(values * spread)
    model.save_pretrained(folder)
    (tokenizer or transformers.AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(folder)
    return str(folder)


def head_for(model, folder, disturb=0.0):
    """An untrained DSpark head. `disturb` changes its embedding, as fine-tuning would."""
    target = TargetModel.fetch(model)
    config = sizes.head_config(sizes.SIZES["small"], target.config, (0,))
    head, (embedding, output) = Head(config, torch.arange(0, 900, 3)), target.tables()
    state = head.state_dict() | {"embed_tokens.weight": embedding + disturb * embedding.roll(1, 0)}
    folder.mkdir()
    notes = Notes(target="org/tiny", vocabulary=tuple(head.vocabulary.tolist()))
    checkpoint.save(folder, state, head, output, notes)
    return str(folder)
