"""The training data on disk: one file for each answer, with the target's states at every token."""

import dataclasses
import os
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SUFFIX = ".safetensors"


@dataclasses.dataclass(frozen=True)
class Sample:
    """The last token was never run, so it has no states."""

    tokens: torch.Tensor  # [length + 1]
    prompt_length: torch.Tensor  # []
    features: torch.Tensor  # [length, layers * hidden]: what a head reads
    final: torch.Tensor  # [length, hidden]: what the target's output head reads

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        save_file({name: value.contiguous() for name, value in vars(self).items()}, partial)
        os.replace(partial, path)

    @classmethod
    def load(cls, path: Path, device: torch.device | str = "cpu") -> "Sample":
        return cls(**load_file(path, str(device)))


def read_tokens(path: Path) -> tuple[torch.Tensor, int]:
    """A sample's tokens and the length of its prompt, without its states."""
    with safe_open(path, "pt") as file:
        return file.get_tensor("tokens"), int(file.get_tensor("prompt_length"))
