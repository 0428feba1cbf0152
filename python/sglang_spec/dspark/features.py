"""The training data on disk: one file for each answer, with the target's states at every token."""

import dataclasses
import os
from pathlib import Path

import torch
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
        """On the CPU the file is mapped, so states that are not used are not read."""
        return cls(**load_file(path, str(device)))
