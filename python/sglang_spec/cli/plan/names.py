"""What the names of the models and of the GPU tell, with no weights and no server."""

import argparse
from typing import Any

from sglang_spec.cli.errors import CommandError
from sglang_spec.policy.cost import Profile
from sglang_spec.policy.estimate.architecture import Architecture, quantization_of
from sglang_spec.policy.estimate.roofline import GPUS, kv_tokens, step_times
from sglang_spec.policy.estimate.rounds import Lengths


class Named:
    def __init__(self, args: argparse.Namespace, lengths: Lengths) -> None:
        self._args, self._context, self._length = args, lengths.context, sum(lengths)
        self._target: Architecture | None = None
        self._drafter: Architecture | None = None

    def target(self) -> Profile:
        args = self._args
        if not (args.model and args.gpu):
            raise CommandError("Give the target: --model and --gpu, or --profile.")
        model = self._target = _read(args.model, args.quantization, self._context)
        self._tp_size = self._fewest_gpus(args.model, model, args.tp_size)
        key = {"model": args.model, "hardware": args.gpu, "tp_size": str(self._tp_size)}
        key |= {"attention": "flashinfer" if model.takes_trees else "fa3", "width": "32"}
        return step_times(model, GPUS[args.gpu], self._tp_size, key | {"bits": str(model.bits)})

    def drafter(self, tp_size: int) -> Profile:
        args = self._args
        if not (args.draft_model and args.gpu):
            raise CommandError(
                "Give the drafter's speed: --draft-model and --gpu, --draft-step-ms, "
                "--draft-profile, or --results of a benchmark that watched the drafter."
            )
        self._drafter = self._drafter or _read(args.draft_model, None, self._context)
        self._fewest_gpus(args.draft_model, self._drafter, 1)
        return step_times(self._drafter, GPUS[args.gpu], tp_size, {})

    def running(self, users: int, *, with_drafter: bool = False) -> int:
        """Those for whose texts the target has KV, as far as we know."""
        if not self._target:
            return users
        models = [self._target, *([self._drafter] if self._drafter and with_drafter else [])]
        tokens = kv_tokens(models, GPUS[self._args.gpu], self._tp_size)
        return min(users, int(tokens / self._length))

    def _fewest_gpus(self, name: str, model: Architecture, given: int | None) -> int:
        for count in [given] if given else [1, 2, 4, 8, 16]:
            if kv_tokens([model], GPUS[self._args.gpu], count) >= self._length:
                return count
        raise CommandError(
            f"{name} has {model.weight_bytes() / 1e9:.0f} GB of weights, so {count} x "
            f"{self._args.gpu} has no room for a request of {self._length:.0f} tokens."
        )


def _read(model: str, quantization: str | None, context: float) -> Architecture:
    """The model is built with no weights, so that transformers counts them for any family."""
    import torch
    from transformers import AutoConfig, AutoModel

    try:
        whole = AutoConfig.from_pretrained(model, trust_remote_code=False)
        config: Any = whole.get_text_config()
        if not 0 < config.num_hidden_layers <= 1000:
            raise ValueError("It must have 1 to 1,000 layers.")
        with torch.device("meta"):
            body = AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
        shapes = {name: tuple(weight.shape) for name, weight in body.named_parameters()}
        quantization = quantization or quantization_of(whole)
        return Architecture.of(config, shapes, quantization, context)
    except Exception as error:  # the Hub, its HTTP client and transformers share no base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CommandError(
            f"Cannot use the configuration of {model}: {cause}\nCheck the name and the network, "
            "set HF_TOKEN for a gated model, or give a folder with its config.json, or a profile."
        ) from None
