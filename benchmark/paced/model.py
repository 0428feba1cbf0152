"""The files and the environment that make an SGLang server speak the scripted language."""

import json
import os
from pathlib import Path

import msgspec

from .device import Device
from .language import VOCABULARY

MODEL_VARIABLE = "PACED_MODEL"
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_WORDS = (*_SPECIAL.values(), *(f"w{n}" for n in range(len(_SPECIAL), VOCABULARY)))
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
SHAPES = {
    name: dict(zip(_SIZES, sizes, strict=True))
    for name, sizes in {
        "scripted": (VOCABULARY, 64, 64, 1, 1, 1, 64),  # SGLang builds it, but it never runs
        "large": (151936, 5120, 25600, 64, 64, 8, 128),  # Qwen3-32B
        "small": (151936, 1024, 3072, 28, 16, 8, 128),  # Qwen3-0.6B
    }.items()
}
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
    "bos_token_id": _WORDS.index("<s>"),
    "eos_token_id": _WORDS.index("</s>"),
}
_TOKENIZER = {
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
    is_real: bool  # it runs on this machine's GPU
    launch_times: str  # the file for them

    @property
    def shape(self) -> str:
        return "scripted" if not self.is_real else "small" if self.is_small else "large"


def install(folder: Path) -> None:
    """Writes models with no weights, and the entry point by which SGLang finds the plugin."""
    for shape, sizes in SHAPES.items():
        (folder / shape).mkdir()
        for name, content in (_TOKENIZER | {"config.json": _CONFIG | sizes}).items():
            (folder / shape / name).write_text(json.dumps(content))
    (package := folder / "paced-0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: paced\nVersion: 0\n")
    entry_point = f"paced = {__package__}.plugin:load"
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry_point}\n")


def environment(folder: Path, model: Model, checkout: Path | None) -> dict[str, str]:
    """With a `checkout`, the server runs that one's product."""
    paths = [folder, checkout and checkout / "python", Path(__file__).parents[2]]
    variables = {
        MODEL_VARIABLE: msgspec.json.encode(model).decode(),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, os.getenv("PYTHONPATH")]))),
        # So that no other device's step costs are found there.
        "XDG_CACHE_HOME": str(folder / ("other" if checkout else "own")),
    }
    simulated = {"SGLANG_SPEC_CPU_AS_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    return variables if model.is_real else variables | simulated
