"""The engines that `peers.py` compares, each behind one function that answers requests."""

import asyncio
import contextlib
import dataclasses
import json
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import transformers

from sglang_spec.cli import launch, load
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request, open_session
from sglang_spec.cli.servers import HOST, Server, free_port

# Answers the requests for so many users at once, with empty caches.
Ask = Callable[[Sequence[Request], int], list[Answer]]
SLOTS, CONTEXT = 16, 4096


@contextlib.contextmanager
def sglang(*servers: Server) -> Iterator[Ask]:
    """The first server answers. Any other is its drafter."""
    clients = [Client(server.url) for server in servers]

    def ask(requests: Sequence[Request], users: int) -> list[Answer]:
        for client in clients:
            client.flush_cache()
        return load.ask(clients[0], requests, users)

    with launch.supervising(servers):
        launch.bring_up(servers)
        if servers[1:]:
            clients[0].wait_for_drafter()
        yield ask


@contextlib.contextmanager
def llama_cpp(command: Sequence[str], threads: int, log: Path) -> Iterator[Ask]:
    port = free_port()
    url = f"http://{HOST}:{port}"
    sizes = f"--threads {threads} --parallel {SLOTS} --ctx-size {CONTEXT} --kv-unified"
    flags = f"--host {HOST} --port {port} --cache-ram 0 {sizes}".split()

    async def ask_all(requests: Sequence[Request], users: int) -> list[Answer]:
        async with open_session() as session:
            return await load.offer(
                load.Load(users), requests, lambda request: _complete(session, url, request)
            )

    with log.open("ab") as file:
        process = subprocess.Popen([*command, *flags], stdout=file, stderr=file)
    try:
        while not _is_healthy(url):
            if process.poll() is not None:
                raise SystemExit(f"llama-server exited: see {log}.")
            time.sleep(0.2)
        yield lambda requests, users: asyncio.run(ask_all(requests, users))
    finally:
        process.kill()
        process.wait()


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


async def _complete(session, url: str, request: Request) -> Answer:
    body = {"prompt": list(request.input_ids), "n_predict": request.max_new_tokens, "stream": True}
    body |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
    answer = Answer(request, time.perf_counter())
    async with session.post(f"{url}/completion", json=body | {"return_tokens": True}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data:") and (tokens := json.loads(line[5:])["tokens"]):
                answer.output_ids += tokens
                answer.arrivals.append((time.perf_counter(), len(tokens)))
    return answer


@dataclasses.dataclass
class _Clock:
    """A streamer for transformers, which is first given the prompts."""

    answers: list[Answer]
    stop: int
    started: bool = False

    def put(self, tokens: torch.Tensor) -> None:
        rows = tokens.reshape(len(self.answers), -1).tolist()
        for answer, new in zip(self.answers, rows, strict=True):
            if self.started and self.stop not in answer.output_ids:
                answer.output_ids += new
                answer.arrivals.append((time.perf_counter(), len(new)))
        self.started = True

    def end(self) -> None:
        pass


@contextlib.contextmanager
def hugging_face(model: str, draft_model: str, drafting: Mapping | None) -> Iterator[Ask]:
    """Assisted generation takes one request at a time. Without it, users are batched."""
    read = transformers.AutoModelForCausalLM.from_pretrained
    target, assistant = read(model, dtype="auto"), None
    if drafting is not None:
        assistant = read(draft_model, dtype="auto")
        assistant.generation_config.update(**drafting)
    stop = target.generation_config.eos_token_id

    def generate(group: Sequence[Request]) -> list[Answer]:
        rows = [torch.tensor(request.input_ids) for request in group]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
        clock = _Clock([Answer(request, time.perf_counter()) for request in group], stop)
        target.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=group[0].max_new_tokens,
            do_sample=False,
            assistant_model=assistant,
            streamer=clock,
        )
        return clock.answers

    def ask(requests: Sequence[Request], users: int) -> list[Answer]:
        size = 1 if assistant else users
        groups = (requests[first : first + size] for first in range(0, len(requests), size))
        return [answer for group in groups for answer in generate(group)]

    yield ask
