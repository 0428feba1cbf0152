"""Heads on disk, with the files and tensor names that DeepSpec publishes."""

import os
import shutil
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sglang_spec.config.declare import ConfigError
from sglang_spec.dspark import config as files
from sglang_spec.dspark.config import Notes
from sglang_spec.dspark.model import Head

_W1, _W2, _OUTPUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight", "lm_head.weight"
_NEVER = -100.0


def save(folder: Path, state: dict[str, Tensor], head: Head, output: Tensor, notes: Notes) -> None:
    """`output` is the target's whole output head, [vocabulary, hidden]."""
    state = {name: value.cpu() for name, value in state.items()} | {_OUTPUT: output}
    if head.markov_head:
        numbers = head.numbers.cpu()
        # Training holds the last column of W1 at 1. Through it, an engine that knows nothing of
        # our short vocabulary is kept from the other tokens, whose logits were never trained.
        others = torch.zeros(1, head.config.markov_rank)
        others[0, -1] = _NEVER
        state[_W1], state[_W2] = state[_W1][numbers], torch.cat([state[_W2], others])[numbers]
    partial = folder / f"{files.WEIGHTS_FILE}.partial"
    stored = {
        name: value.to(torch.bfloat16, copy=True).contiguous() for name, value in state.items()
    }
    save_file(stored, partial, {"format": "pt"})
    config = msgspec.to_builtins(head.config) | {"dtype": "bfloat16"}
    (folder / files.CONFIG_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(config)))
    (folder / files.NOTES_FILE).write_bytes(msgspec.json.encode(notes))
    # safetensors lets only the owner read, and the server may run as another user.
    shutil.copymode(folder / files.CONFIG_FILE, partial)
    os.replace(partial, folder / files.WEIGHTS_FILE)


def load(folder: Path) -> tuple[Head, Notes]:
    """On the CPU, at the stored precision."""
    config, notes = files.read(folder)
    vocabulary = torch.tensor(notes.vocabulary or range(config.vocab_size), device="cpu")
    with torch.device("meta"):
        head = Head(config, vocabulary)
    try:
        shards = sorted(folder.glob("model*.safetensors"))
        if not shards:
            raise ConfigError(f"The DSpark head {folder} has no {files.WEIGHTS_FILE}.")
        state = {name: value for shard in shards for name, value in load_file(shard).items()}
        previous = torch.cat([vocabulary, head.numbers.argmax()[None]])
        for name, rows in ((_OUTPUT, vocabulary), (_W2, vocabulary), (_W1, previous)):
            if name in state:
                state[name] = state[name][rows]
        head.load_state_dict(state, assign=True)
    except (OSError, SafetensorError, RuntimeError, IndexError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(f"Cannot load the DSpark head {folder}: {cause}") from None
    return head.requires_grad_(False), notes
