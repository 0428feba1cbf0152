"""A head's two descriptions: DeepSpec's `config.json`, and our own notes beside it."""

import contextlib
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from sglang_spec.config.declare import ConfigError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**22)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**22)]
Weight = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]

ARCHITECTURE = "Qwen3DSparkModel"
CONFIG_FILE, NOTES_FILE, WEIGHTS_FILE = "config.json", "sglang_spec.json", "model.safetensors"
FORMAT_VERSION = 1


class HeadConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The layers are Qwen3's, whatever the target's are: a head needs only its hidden states."""

    architectures: tuple[str, ...] = (ARCHITECTURE,)
    model_type: str = "qwen3"
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
    rope_parameters: dict[str, Any]
    layer_types: tuple[str, ...] = ()
    tie_word_embeddings: bool = False
    num_target_layers: Size
    target_layer_ids: Annotated[tuple[Index, ...], msgspec.Meta(min_length=1)]
    block_size: Size
    sample_from_anchor: bool = True
    mask_token_id: Index
    num_anchors: int = 512
    markov_rank: Index
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = False

    def __post_init__(self) -> None:
        supported = {
            "architectures": (self.architectures, (ARCHITECTURE,)),
            "hidden_act": (self.hidden_act, "silu"),
            "rope_type": (self.rope_parameters.get("rope_type", "default"), "default"),
            "layer_types": ({*self.layer_types, "full_attention"}, {"full_attention"}),
            "markov_head_type": (self.markov_head_type, "vanilla"),
            "sample_from_anchor": (self.sample_from_anchor, True),
        }
        for name, (found, wanted) in supported.items():
            if found != wanted:
                raise ValueError(f"its {name} is {found}, and only {wanted} is supported")
        theta = self.rope_parameters.get("rope_theta")
        if not (isinstance(theta, int | float) and 0 < theta < math.inf):
            raise ValueError("its rope_theta is not a positive number")
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("its attention heads do not divide evenly")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("its mask_token_id is not in its vocabulary")


class Notes(msgspec.Struct, frozen=True):
    """What DeepSpec's format has no place for. A published head has the defaults."""

    version: int = FORMAT_VERSION
    target: str = ""
    # For each position: the weights of the confidence logit and the draft's own, and a bias.
    calibration: tuple[tuple[Weight, Weight, Weight], ...] = ()
    vocabulary: tuple[Index, ...] = ()  # the tokens that it drafts; all if empty

    def __post_init__(self) -> None:
        if self.version != FORMAT_VERSION:
            raise ValueError(f"it has format {self.version}; this release reads {FORMAT_VERSION}")


def locate(name: str) -> Path:
    """The folder of a head, which is fetched if `name` is one on the Hub."""
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ConfigError(f"--spectre-dspark-path: there is no folder {name}.")
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(name, CONFIG_FILE)).parent
        _read(folder / CONFIG_FILE, HeadConfig)
        hf_hub_download(name, WEIGHTS_FILE)
    except ConfigError:
        raise
    except Exception as error:  # the Hub and its HTTP client share no base
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{name} is no folder, and the Hub did not serve it: {cause}") from None
    with contextlib.suppress(Exception):  # published heads have none
        hf_hub_download(name, NOTES_FILE)
    return folder


def read(folder: Path) -> tuple[HeadConfig, Notes]:
    config = _read(folder / CONFIG_FILE, HeadConfig)
    notes = _read(folder / NOTES_FILE, Notes) if (folder / NOTES_FILE).exists() else Notes()
    if len(notes.calibration) not in (0, config.block_size):
        raise ConfigError(f"{folder / NOTES_FILE} is for a head with another block size.")
    if max(notes.vocabulary, default=0) >= config.vocab_size:
        raise ConfigError(f"{folder / NOTES_FILE} is for a head with another vocabulary.")
    return config, notes


def _read(path: Path, kind: type[T]) -> T:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and "rope_theta" in fields:  # as transformers 4 wrote it
            rope = {"rope_theta": fields["rope_theta"], **(fields.get("rope_scaling") or {})}
            fields.setdefault("rope_parameters", rope)
        return msgspec.convert(fields, kind)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} does not describe a usable DSpark head: {error}.") from None


def other_target(folder: object, notes: Notes, target: str, evidence: str) -> ConfigError:
    made_for = notes.target or "another model"
    return ConfigError(
        f"The DSpark head {folder} was trained for {made_for}, not {target}: {evidence}. "
        "Make one for this model with `sglang-spec train dspark`."
    )


def check_target(folder: Path, name: str, target: Any) -> None:
    """Compares shapes with `target`, a transformers configuration. Weights are compared later."""
    config, notes = read(folder)
    sizes = {
        "hidden size": (config.hidden_size, target.hidden_size),
        "number of layers": (config.num_target_layers, target.num_hidden_layers),
        "vocabulary size": (config.vocab_size, target.vocab_size),
    }
    for what, (expected, found) in sizes.items():
        if expected != found:
            raise other_target(
                folder, notes, name, f"it expects the {what} {expected}, not {found}"
            )
