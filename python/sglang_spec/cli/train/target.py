"""What training needs of the target's own files: its shape, its embedding and its output head."""

from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from sglang_spec.cli import models
from sglang_spec.cli.errors import CommandError


class TargetModel(NamedTuple):
    config: Any  # of transformers
    embedding: Tensor  # [vocabulary, hidden], as the output head is
    output: Tensor

    @classmethod
    def fetch(cls, name: str) -> "TargetModel":
        models.download(name)
        if not (files := models.local_weights(name)):
            raise CommandError(f"{name} has no weights in the safetensors format.")
        try:
            whole = AutoConfig.from_pretrained(files[0].parent, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise CommandError(f"Cannot read the configuration of {name}: {error}") from None
        if (embedding := _table(name, "embed_tokens.weight")) is None:
            raise CommandError(f"{name} is not laid out as Llama and Qwen3 are: no embed_tokens.")
        config: Any = whole.get_text_config()
        is_tied = getattr(config, "tie_word_embeddings", False)
        output = None if is_tied else _table(name, "lm_head.weight")
        return cls(config, embedding, embedding if output is None else output)


def _table(model: str, ending: str) -> Tensor | None:
    """It is mapped from its file, and so takes no memory until it is used."""
    for path in sorted(models.local_weights(model)):
        with safe_open(path, "pt") as file:
            if names := [name for name in file.keys() if name.endswith(ending)]:  # noqa: SIM118
                table: Tensor = file.get_tensor(min(names, key=len))
                if table.element_size() < 2 or not table.is_floating_point():
                    raise CommandError(f"{model} has a quantized {ending}: use the original model.")
                return table
    return None
