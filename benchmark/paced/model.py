"""The files and the environment that make an SGLang server run the scripted model."""

import json
import os
from pathlib import Path

import msgspec

from .device import Device
from .language import VOCABULARY

MODEL_VARIABLE = "PACED_MODEL"
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_WORDS = (*_SPECIAL.values(), *(f"w{n}" for n in range(len(_SPECIAL), VOCABULARY)))
_FILES = {
    # SGLang builds these layers, but the plugin never runs them.
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
        **dict.fromkeys(("hidden_size", "intermediate_size"), 64),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
        "bos_token_id": _WORDS.index("<s>"),
        "eos_token_id": _WORDS.index("</s>"),
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL},
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "unk_token": "<unk>",
            "vocab": {word: token for token, word in enumerate(_WORDS)},
        },
    },
}


class Model(msgspec.Struct, frozen=True):
    device: Device
    seed: int  # of the language
    is_small: bool  # it only guesses at the language


def install(folder: Path) -> None:
    """Writes a model with no weights, and the entry point by which SGLang finds the plugin."""
    for name, content in _FILES.items():
        (folder / name).write_text(json.dumps(content))
    (package := folder / "paced-0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: paced\nVersion: 0\n")
    entry_point = f"paced = {__package__}.plugin:load"
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry_point}\n")


def environment(folder: Path, model: Model) -> dict[str, str]:
    paths = [str(folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {
        MODEL_VARIABLE: msgspec.json.encode(model).decode(),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SGLANG_SPEC_CPU_AS_GPU": "1",
        "XDG_CACHE_HOME": str(folder),  # so that no other device's step costs are found there
    }
