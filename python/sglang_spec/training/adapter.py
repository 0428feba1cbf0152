"""A drafter with a LoRA adapter: its loss, its hit rate, and its files in PEFT's format."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from sglang_spec.training.examples import Example
from sglang_spec.training.loop import Loop, Schedule, has_bfloat16, trained_weights

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_TRAINED, _OTHER = "default", "other"  # PEFT writes an adapter of any other name to a subfolder
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


def fused_names(modules: Collection[str]) -> set[str]:
    """SGLang computes some of transformers' layers as one, and adapts those only together."""
    return {_FUSED.get(name, name) for name in modules}


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"{folder} is not an adapter for this model ({cause})") from None


def load_model(name: str, device: torch.device) -> Any:
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    return model.to(device)


class AdaptedModel(nn.Module):
    """The model's own weights are frozen. Dropout stays off, so a resumed run repeats itself."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model.eval()

    @classmethod
    def with_new_adapter(cls, model: Any, rank: int, modules: Collection[str]) -> "AdaptedModel":
        """`modules` are as SGLang names them. Raises ValueError if the model has none of them."""
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        kinds = {name.rpartition(".")[2] for name in linear}
        found = sorted(kind for kind in kinds if _FUSED.get(kind, kind) in modules)
        if not found:
            raise ValueError(f"it has no {' or '.join(modules)}, the layers that SGLang adapts")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=found
        )
        return cls(peft.get_peft_model(model, config))

    @classmethod
    def with_adapter_from(cls, model: Any, folder: Path) -> "AdaptedModel":
        with _reading(folder):
            return cls(peft.PeftModel.from_pretrained(model, folder, is_trainable=True))

    @property
    def config(self) -> Any:
        """PEFT's, of the adapter that is trained."""
        return self._model.peft_config[_TRAINED]

    def forward(self, example: Example) -> Tensor:
        """The cross-entropy of the answer's tokens."""
        logits, answer = self._predict(example)
        return F.cross_entropy(logits.float(), answer)

    def _predict(self, example: Example) -> tuple[Tensor, Tensor]:
        """The logits before each token of the answer, [answer, vocabulary], and those tokens."""
        tokens = torch.tensor(example.tokens, dtype=torch.long, device=self._model.device)
        count = example.answer_length
        output = self._model(tokens[None, :-1], use_cache=False, logits_to_keep=count)
        return output.logits[0, -count:], tokens[-count:]

    @torch.no_grad()
    def hit_rate(self, examples: Sequence[Example]) -> float:
        """The share of the answers' tokens that are the drafter's first choice."""
        predictions = map(self._predict, examples)
        hits = sum(int((logits.argmax(-1) == answer).sum()) for logits, answer in predictions)
        return hits / sum(example.answer_length for example in examples)

    def hit_rate_with(self, folder: Path | None, examples: Sequence[Example]) -> float:
        """With the adapter in `folder`, or with none, in place of the one that is trained."""
        model = self._model
        with contextlib.ExitStack() as stack:
            if folder is None:
                stack.enter_context(model.disable_adapter())
            else:
                with _reading(folder):
                    model.load_adapter(folder, _OTHER)
                stack.callback(model.delete_adapter, _OTHER)
                model.set_adapter(_OTHER)
                stack.callback(model.set_adapter, _TRAINED)
            return self.hit_rate(examples)

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, save_embedding_layers=False)
        # safetensors lets only the owner read, and the drafter may run as another user.
        shutil.copymode(folder / CONFIG_FILE, folder / WEIGHTS_FILE)


class AdapterTrainer(Loop):
    """It takes one answer in a step, so nothing is padded."""

    def __init__(
        self, drafter: AdaptedModel, examples: Sequence[Example], schedule: Schedule
    ) -> None:
        group = {"params": list(trained_weights(drafter).values()), "factor": 1.0}
        optimizer = torch.optim.AdamW([group], betas=(0.9, 0.98), weight_decay=0, fused=True)
        super().__init__(drafter, [optimizer], schedule)
        self._examples = examples

    def _batch(self) -> tuple[Example]:
        [turn] = self._turns()
        return (self._examples[self.schedule.answer_at(turn, len(self._examples))],)
