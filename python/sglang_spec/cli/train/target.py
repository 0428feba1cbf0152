"""What training needs of the target's own files: its shape, its embedding and its output head."""

import dataclasses
from typing import Any

from safetensors import safe_open
from torch import Tensor

from sglang_spec.cli import models
from sglang_spec.cli.errors import CommandError


@dataclasses.dataclass(frozen=True)
class TargetModel:
    name: str
    config: Any  # of transformers

    @classmethod
    def fetch(cls, name: str) -> "TargetModel":
        from transformers import AutoConfig

        models.download(name)
        if not (files := models.local_weights(name)):
            raise CommandError(f"{name} has no weights in the safetensors format.")
        try:
            config = AutoConfig.from_pretrained(files[0].parent, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise CommandError(f"Cannot read the configuration of {name}: {error}") from None
        target = cls(name, config.get_text_config())
        if not target._find("embed_tokens.weight"):
            raise CommandError(f"{name} is not laid out as Llama and Qwen3 are: no embed_tokens.")
        return target

    def tables(self) -> tuple[Tensor, Tensor]:
        """The embedding and the output head, each [vocabulary, hidden]."""
        embedding = self._read("embed_tokens.weight")
        untied = self._find("lm_head.weight") and not self.config.tie_word_embeddings
        return embedding, self._read("lm_head.weight") if untied else embedding

    def _find(self, ending: str) -> tuple[str, str] | None:
        for path in sorted(models.local_weights(self.name)):
            with safe_open(path, "pt") as file:
                if names := [name for name in file.keys() if name.endswith(ending)]:  # noqa: SIM118
                    return str(path), min(names, key=len)
        return None

    def _read(self, ending: str) -> Tensor:
        path, name = self._find(ending) or ("", "")
        with safe_open(path, "pt") as file:
            table: Tensor = file.get_tensor(name)
        if table.element_size() < 2 or not table.is_floating_point():
            raise CommandError(
                f"{name} of {self.name} is quantized: train with the original model."
            )
        return table
