"""Models on disk or on the Hugging Face Hub. The libraries load on first use, being slow to."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Repositories often hold training records too, and the same weights again in other formats.
_NEEDED = re.compile(
    r"[^/]*(config|token|vocab|merges|template|index)[^/]*\.(json|txt)"
    r"|[^/]*\.(model|jinja|safetensors)"
)

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """`loaded` is the tokenizer of transformers."""

    def __init__(self, model: str) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        folder = _local_folder(model)
        source = str(folder) if folder and (folder / "tokenizer.json").exists() else model
        with progress(f"Loading the tokenizer of {model}"):
            from transformers import AutoTokenizer

            try:
                self.loaded: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            except Exception as error:  # the Hub, its HTTP client and tokenizers share no base
                raise _unavailable(model, error) from None

    def encode(
        self, messages: Messages, *, raw: bool = False, tools: Sequence[object] | None = None
    ) -> list[int]:
        """The prompt that asks for the next answer. Raises ValueError if the template refuses."""
        tokenizer = self.loaded
        if raw or not tokenizer.chat_template:
            return list(tokenizer.encode("\n\n".join(turn["content"] for turn in messages)))
        try:
            text = tokenizer.apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses it: {error}") from None
        return list(tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.loaded.decode(list(tokens), skip_special_tokens=True))


def download(model: str) -> None:
    """Fetches a model unless it is here, so that a launch spends no silent minutes on that."""
    if Path(model).is_dir() or local_weights(model):
        return
    from huggingface_hub import constants, hf_hub_download, model_info
    from huggingface_hub.utils.tqdm import disable_progress_bars

    blobs = Path(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"), "blobs")

    def fetched() -> str:
        with contextlib.suppress(OSError):  # files are renamed as they complete
            return f"{sum(blob.stat().st_size for blob in blobs.iterdir()) / 1e6:.0f} MB"
        return ""

    with progress(f"Downloading {model}", fetched), disable_progress_bars():
        try:
            # File by file, since some mirrors of the Hub cannot list a snapshot. The weights come
            # last, because they are what marks a download as complete.
            names = [file.rfilename for file in model_info(model).siblings or []]
            for name in sorted(filter(_NEEDED.fullmatch, names), key=_holds_weights):
                hf_hub_download(model, name)
        except Exception as error:
            raise _unavailable(model, error) from None


def _holds_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def weight_bytes(model: str) -> int | None:
    """The size of a model's weights, if that can be had without fetching them."""
    if (files := local_weights(model)) or Path(model).is_dir():
        return sum(file.stat().st_size for file in files) or None
    from huggingface_hub import model_info

    try:
        listing = model_info(model, files_metadata=True, timeout=30).siblings or []
    except Exception:
        return None
    weights = (f for f in listing if f.rfilename.endswith(".safetensors"))
    return sum(f.size or 0 for f in weights if "/" not in f.rfilename) or None


def context_length(model: str) -> int | None:
    """Most tokens in a request, where the model's configuration leaves no doubt."""
    if (folder := _local_folder(model)) is None:
        return None
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    scaled = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("factor")
    return None if scaled else config.get("max_position_embeddings")


def _local_folder(model: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json")
    except ValueError:
        raise CommandError(f"{model} is neither a folder nor a name on the Hub.") from None
    return Path(config).parent if isinstance(config, str) else None


def local_weights(model: str) -> list[Path]:
    """Empty unless every shard is here."""
    if (folder := _local_folder(model)) is None:
        return []
    names = {"model.safetensors"}
    with contextlib.suppress(OSError, ValueError, KeyError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        names = set(index["weight_map"].values())
    files = [folder / name for name in names]
    return files if all(file.exists() for file in files) else []


def _unavailable(model: str, error: Exception) -> CommandError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return CommandError(
        f"Cannot load {model}: {cause}\nCheck the name and the network, set HF_TOKEN for a gated "
        "model, or give a folder that holds the model."
    )
