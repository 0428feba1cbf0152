"""A target and its drafter with random weights. Nothing is downloaded."""

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny_models

VOCABULARY = 4096
# A mask's fault must show above bf16's rounding, so attention is sharp and counts for much.
_GAINS = {"q_norm": 2.0, "o_proj": 6.0}
_DRAFTER_NOISE = 0.3  # of its output head, so that the right token is often its second choice


def tokenizer(size):
    words = ["<unk>", "<s>", "</s>", "Yes", "No", *(f"w{n}" for n in range(5, size))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def models(folder):
    return _model(folder / "target", 0.0), _model(folder / "drafter", _DRAFTER_NOISE)


def _model(folder, noise):
    # Heads of Qwen3's own size, so that FlashInfer compiles its kernels once for all the checks.
    tiny_models.qwen3(folder, tokenizer=tokenizer(VOCABULARY), vocab_size=VOCABULARY, head_dim=128)
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] = weights[name] * _GAINS.get(name.split(".")[-2], 1.0)
    head = weights["lm_head.weight"]
    head += noise * head.std() * torch.randn(head.shape, generator=torch.Generator().manual_seed(7))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
