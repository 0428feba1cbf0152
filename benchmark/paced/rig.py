"""The servers that the experiments share, and the figure that they all report."""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import requests

from sglang_spec.cli import cores, launch
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.policy.drafter.steps import MOST_ROWS

from . import model
from .device import DRAFTER, local_rival
from .language import FIRST_WORD, VOCABULARY, Language

READY = "The servers are ready."
_SIMULATED = "--max-total-tokens 400000 --max-running-requests 256"
_REAL = "--mem-fraction-static 0.95 --sleep-on-idle"


class Run(NamedTuple):
    speedup: float  # of decoding, over the simulated device alone
    accept_length: float
    began_at: float  # the decoding, on `time.perf_counter`
    ended_at: float


class Pair(NamedTuple):
    name: str  # empty for this checkout's
    target: Server
    drafter: Server
    link: str


class Rig:
    """`stock` and `small` are the target's and the drafter's models with no flag of ours."""

    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self._args, self.servers = folder, args, list[Server]()
        self.device = msgspec.structs.replace(args.device, scale=args.scale, backend=args.backend)
        self.small_device = msgspec.structs.replace(DRAFTER, scale=args.scale)
        self.language, self._random = Language(args.seed), random.Random(args.seed)
        self.context = args.prompt + args.tokens / 2
        model.install(folder)
        self.pairs = [self._pair(checkout) for checkout in (None, *args.beside)]
        self.stock = self._server("stock", [], is_small=False)
        self.small = self._server("small", [], is_small=True)

    def _pair(self, checkout: Path | None) -> Pair:
        name, link = checkout.name if checkout else "", f"zmq://{HOST}:{free_port()}"
        args, role = self._args, ["--speculative-algorithm", "SPECTRE", "--spectre-role"]
        flags = [*role, "target", "--spectre-drafters", link, *args.target_flags]
        target = self._server(f"{name}target", flags, is_small=False, checkout=checkout)
        flags = [*role, "draft", "--spectre-listen", link, *args.drafter_flags]
        drafter = self._server(f"{name}drafter", flags, is_small=True, checkout=checkout)
        return Pair(name, target, drafter, link)

    def standalone(self, batch: int) -> Server:
        """Stock SGLang with the small model on the large one's GPU, at its best chain length."""
        _, chain = local_rival(self.device, self.small_device, batch, self.context)
        flags = f"""--speculative-algorithm STANDALONE --speculative-eagle-topk 1
            --speculative-num-steps {chain} --speculative-num-draft-tokens {chain + 1}
            --speculative-draft-model-path {self.folder / "small"}"""
        return self._server(f"standalone-{batch}", flags.split(), is_small=False, batch=batch)

    def _server(
        self,
        name: str,
        flags: Sequence[str],
        *,
        is_small: bool,
        checkout: Path | None = None,
        batch: int | None = None,
    ) -> Server:
        args, own = self._args, cores.choose()
        is_real = ("drafter" if is_small else "target") in args.gpu
        device, times = self.small_device if is_small else self.device, f"{self.folder}/{name}.json"
        spoken = model.Model(device, args.seed, is_small, is_real, times)
        sizes = _SIMULATED
        if is_real:  # several servers share the GPU's memory
            most = batch or max(args.batches) + is_small * max(args.users)
            tokens = most * (args.prompt + args.tokens + 64) + 8192
            running = MOST_ROWS if is_small else most  # draft rows need its larger graphs
            sizes = f"{_REAL} --max-running-requests {running} --max-total-tokens {tokens}"
            sizes += f" --attention-backend {args.backend}"
            if is_small:
                sizes += " --cuda-graph-max-bs-prefill 2048"
                flags = [*flags, *["--spectre-draft-kv-share=0.9"] * ("draft" in flags)]
            else:  # its prefill is not timed
                sizes += " --disable-prefill-cuda-graph"
        server = Server(
            str(self.folder / spoken.shape),
            ["--load-format", "dummy", "--chunked-prefill-size", "8192", *sizes.split(), *flags],
            # A core each, so that figures from machines of different sizes can be compared.
            cores=None if is_real else own.drafter[-1:] if is_small else own.target[:1],
            log=self.folder / f"{name}.log",
            env=model.environment(self.folder, spoken, checkout),
        )
        self.servers.append(server)
        return server

    def bring_up(self, *baselines: Server) -> None:
        paired = [server for pair in self.pairs for server in (pair.target, pair.drafter)]
        launch.bring_up([*paired, *baselines])
        for pair in self.pairs:
            Client(pair.target.url).wait_for_drafter()
        for server in (*(pair.target for pair in self.pairs), *baselines):
            list(generate(server, self.prompts(2), 32, {}))  # a first use compiles kernels
        if self._args.hold:
            print(READY, flush=True)
            sys.stdin.read()

    def prompts(self, count: int) -> list[list[int]]:
        """New ones each time, so that the prefix cache spares no prefill."""
        words = range(FIRST_WORD, VOCABULARY)
        return [self._random.choices(words, k=self._args.prompt) for _ in range(count)]

    def run(self, server: Server, batch: int, tokens: int, **sampling: float) -> Run:
        """One batch of requests, from the last prompt's first token to the last answer."""
        prompts, answers, began_at = self.prompts(batch), {}, 0.0
        for now, answer in generate(server, prompts, tokens, sampling):
            began_at = began_at if answer["index"] in answers else now
            answers[answer["index"]] = answer
        texts = np.array([[prompts[n][-1], *answers[n]["output_ids"]] for n in range(batch)])
        if (texts[:, 1:] != self.language.following[texts[:, :-1]]).any():
            raise CommandError("An answer is not the one that the model gives alone.")
        lengths = [answer["meta_info"].get("spec_accept_length", 1) for answer in answers.values()]
        alone_s = (tokens - 1) * self.device.token_s(batch, self._args.prompt + tokens / 2)
        return Run(alone_s / (now - began_at), sum(lengths) / batch, began_at, now)

    def launch_ms(self) -> dict[str, dict[str, float]]:
        """For each server that has run, and each kind of step."""
        files = sorted(self.folder.glob("*.json"))
        return {f.stem: {k: 1e3 * s for k, s in json.loads(f.read_text()).items()} for f in files}


def generate(
    server: Server, prompts: list[list[int]], tokens: int, sampling: Mapping[str, float]
) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each answer's first token and its end, with the time at which they came.

    The prompts go in one call, so that they arrive together and cost HTTP little.
    """
    params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **sampling}
    params["stream_interval"] = tokens + 64
    body = {"input_ids": prompts, "sampling_params": params, "stream": True}
    session = requests.Session()
    session.trust_env = False  # loopback needs no proxy
    with session.post(f"{server.url}/generate", json=body, stream=True, timeout=900) as response:
        response.raise_for_status()
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))


def total(counters: Mapping[str, float], name: str) -> float:
    """Over all of a counter's labels."""
    return sum(count for key, count in counters.items() if key.partition(".")[0] == name)
