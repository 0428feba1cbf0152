"""The four servers that the experiments share, and the figure that they all report."""

import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import requests

from sglang_spec.cli import launch
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.servers import Server

from . import model
from .device import Device
from .language import FIRST_WORD, VOCABULARY, Language

PROMPT = 16
_FLAGS = (
    *("--load-format", "dummy", "--max-total-tokens", "400000"),
    *("--max-running-requests", "256", "--chunked-prefill-size", "8192"),
)


class Run(NamedTuple):
    speedup: float  # over the device alone
    accept_length: float


class Rig:
    """`stock` and `small` are the target's and the drafter's models with no flag of ours."""

    def __init__(self, setup: launch.Launch, large: Device, small: Device, seed: int) -> None:
        self.link, self.folder, self.device = setup.link, Path(setup.model), large
        self.language, self._random = Language(seed), random.Random(seed)
        model.install(self.folder)

        def paced(like: Server, device: Device, *, is_small: bool) -> Server:
            env = model.environment(self.folder, model.Model(device, seed, is_small))
            flags = [*_FLAGS, *like.flags]
            return Server(like.model, flags, cores=like.cores, log=like.log, env=env)

        self.target = paced(setup.target(), large, is_small=False)
        self.stock = paced(setup.plain(), large, is_small=False)
        self.drafter = paced(setup.drafter(), small, is_small=True)
        plain = Server(setup.model, cores=setup.cores.drafter, log=setup.logs / "small.log")
        self.small = paced(plain, small, is_small=True)
        self.servers = [self.target, self.drafter, self.stock, self.small]

    def bring_up(self, *baselines: Server) -> None:
        launch.bring_up([self.target, self.drafter, *baselines])
        Client(self.target.url).wait_for_drafter()

    def prompts(self, count: int) -> list[list[int]]:
        """New ones each time, so that the prefix cache spares no prefill."""
        word = self._random.randrange
        return [[word(FIRST_WORD, VOCABULARY) for _ in range(PROMPT)] for _ in range(count)]

    def run(self, server: Server, batch: int, tokens: int, **sampling: float) -> Run:
        """One batch of requests, from sending them to the last answer."""
        prompts, started_at = self.prompts(batch), time.perf_counter()
        answers = generate(server, prompts, tokens, sampling).json()
        seconds = time.perf_counter() - started_at
        texts = np.hstack((prompts, [answer["output_ids"] for answer in answers]))[:, PROMPT - 1 :]
        expected = self.language.following(texts[:, :-1], PROMPT - 1 + np.arange(tokens))
        if (texts[:, 1:] != expected).any():
            raise CommandError("An answer is not the one that the model gives alone.")
        lengths = [answer["meta_info"].get("spec_accept_length", 1) for answer in answers]
        return Run(self.device.alone_s(batch, PROMPT, tokens) / seconds, sum(lengths) / batch)


def generate(
    server: Server, prompts: list[list[int]], tokens: int, sampling: Mapping[str, float]
) -> requests.Response:
    """The prompts go in one call, so that they arrive together and cost HTTP little."""
    params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **sampling}
    stream = "stream_interval" in sampling
    body: dict[str, Any] = {"input_ids": prompts, "sampling_params": params, "stream": stream}
    session = requests.Session()
    session.trust_env = False  # loopback needs no proxy
    response = session.post(f"{server.url}/generate", json=body, stream=stream, timeout=900)
    response.raise_for_status()
    return response


def total(counters: Mapping[str, float], name: str) -> float:
    """Over all of a counter's labels."""
    return sum(count for key, count in counters.items() if key.partition(".")[0] == name)
