"""Small models with random weights, of families that are too large to test with real ones.

All have the same embedding and output head, and layers that only disturb what those predict. So
any one drafts for any other with some success, and yet every token depends on its context.
"""

import json

import torch
import transformers
from safetensors.torch import save_file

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
LINEAR_ATTENTION = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
VISION_TOKENS = {"image": 3, "video": 4, "vision_start": 5, "vision_end": 6}
PROJECTIONS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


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


def qwen3_next(folder, seed=4):
    experts = {"num_experts": 4, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    config = transformers.Qwen3NextConfig(**SHAPE | LINEAR_ATTENTION | experts | sizes)
    return _save(config, folder, seed)


def qwen3_5(folder, seed=5):
    """As it is published: with a vision tower, and so with positions in three dimensions."""
    rope = {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    return _with_vision(transformers.Qwen3_5Config, LINEAR_ATTENTION, rope, {}, folder, seed)


def qwen3_vl(folder, seed=6):
    rope, vision = {"mrope_section": [12, 10, 10]}, {"deepstack_visual_indexes": [0]}
    return _with_vision(transformers.Qwen3VLConfig, {}, rope, vision, folder, seed)


def _with_vision(kind, text, rope, vision, folder, seed):
    rope |= {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    vision |= {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = kind(
        text_config=SHAPE | text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": SHAPE["hidden_size"]},
        dtype=SHAPE["dtype"],
        **{f"{mark}_token_id": token for mark, token in VISION_TOKENS.items()},
    )
    processor = {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
    for name, kind in (("", "Qwen2VLImageProcessor"), ("video_", "Qwen3VLVideoProcessor")):
        own = {f"{name or 'image_'}processor_type": kind}
        folder.mkdir(exist_ok=True)
        (folder / f"{name}preprocessor_config.json").write_text(json.dumps(processor | own))
    return _save(config, folder, seed, auto=transformers.AutoModelForImageTextToText)


def adapter_for(model, folder, modules=PROJECTIONS, rank=5, spread=0.03):
    """A LoRA adapter in PEFT's format. Also returns what it adds to each weight."""
    base, random = transformers.AutoModelForCausalLM.from_pretrained(model), torch.Generator()
    random.manual_seed(rank)
    tensors, changes = {}, {}
    for name, module in base.named_modules():
        if (kind := name.rpartition(".")[2]) in modules.split():
            embeds = kind == "embed_tokens"
            outputs, inputs = module.weight.T.shape if embeds else module.weight.shape
            down = torch.randn(rank, inputs, generator=random) * (1 if embeds else inputs**-0.5)
            up = torch.randn(outputs, rank, generator=random) * spread
            keys = "lora_embedding_{}" if embeds else "lora_{}.weight"
            for letter, tensor in (("A", down), ("B", up)):
                tensors[f"base_model.model.{name}.{keys.format(letter)}"] = tensor
            changes[f"{name}.weight"] = 2 * ((up @ down).T if embeds else up @ down)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    config["target_modules"] = modules.split()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder), changes


def _save(config, folder, seed, tokenizer=None, auto=transformers.AutoModelForCausalLM):
    model = auto.from_config(config)
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.data.fill_(-1.5)  # so that a recurrent state lasts for some twenty tokens
        elif weight.dim() > 1 and ".visual." not in name:
            in_layer = ".layers." in name
            spread = weight.shape[-1] ** -0.5
            if "embed_tokens" in name:
                spread = 1.0
            elif "lm_head" in name:
                spread *= 4  # so that sampling, too, has favourites
            elif any(last in name for last in ("o_proj", "out_proj", "down_proj")):
                spread *= 0.15
            values = torch.randn(weight.shape, generator=own if in_layer else shared)
            weight.data.copy_(values * spread)
    model.save_pretrained(folder)
    (tokenizer or transformers.AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(folder)
    return str(folder)


def head_for(model, folder, disturb=0.0):
    """An untrained DSpark head. `disturb` changes its embedding, as fine-tuning would."""
    target, embedding, output = TargetModel.fetch(model)
    head = Head(sizes.head_config(sizes.SIZES["small"], target, (0,)), torch.arange(0, 900, 3))
    state = head.state_dict() | {"embed_tokens.weight": embedding + disturb * embedding.roll(1, 0)}
    folder.mkdir()
    notes = Notes(target="org/tiny", vocabulary=tuple(head.vocabulary.tolist()))
    checkpoint.save(folder, state, head, output, notes)
    return str(folder)
