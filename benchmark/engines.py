"""The engines that `peers.py` compares, each behind one function that answers requests."""

import asyncio
import contextlib
import json
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sglang_spec.cli import launch, load
from sglang_spec.cli.client import Client
from sglang_spec.cli.generate import Answer, Request, open_session
from sglang_spec.cli.servers import HOST, Server, free_port

# Answers the requests one at a time, with empty caches.
Ask = Callable[[Sequence[Request]], list[Answer]]
CONTEXT = 4096


@contextlib.contextmanager
def sglang(*servers: Server) -> Iterator[Ask]:
    """The first server answers. Any other is its drafter.

    A launch takes longer than a run, so they are frozen afterwards, and the caller stops them.
    """
    clients = [Client(server.url) for server in servers]

    def ask(requests: Sequence[Request]) -> list[Answer]:
        for client in clients:
            client.flush_cache()
        return load.ask(clients[0], requests)

    for server in servers:
        server.send_signal(signal.SIGCONT)
    launch.bring_up(servers)
    if servers[1:]:
        clients[0].wait_for_drafter()
    yield ask
    for server in servers:
        server.send_signal(signal.SIGSTOP)


@contextlib.contextmanager
def llama_cpp(command: Sequence[str], threads: int, log: Path) -> Iterator[Ask]:
    port = free_port()
    url = f"http://{HOST}:{port}"
    sizes = f"--threads {threads} --parallel 1 --ctx-size {CONTEXT}"
    flags = f"--host {HOST} --port {port} --cache-ram 0 {sizes}".split()

    async def ask_all(requests: Sequence[Request]) -> list[Answer]:
        async with open_session() as session:
            return await load.offer(
                load.Load(), requests, lambda request: _complete(session, url, request)
            )

    with log.open("ab") as file:
        process = subprocess.Popen([*command, *flags], stdout=file, stderr=file)
    try:
        while not _is_healthy(url):
            if process.poll() is not None:
                raise SystemExit(f"llama-server exited: see {log}.")
            time.sleep(0.2)
        yield lambda requests: asyncio.run(ask_all(requests))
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
