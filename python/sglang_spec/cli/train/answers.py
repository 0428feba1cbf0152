"""Has a real server answer the prompts, and record its hidden states as it does."""

import asyncio
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from sglang_spec.cli import launch
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request, generate, open_session
from sglang_spec.cli.load import together
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import progress, say
from sglang_spec.config.options import ALGORITHM
from sglang_spec.dspark.features import SUFFIX

FORMAT_VERSION = 1
MOST_KV_TOKENS = 2**16  # the server keeps the states of its whole pool in RAM
_RECORDING_S, _POLL_S = 30, 0.05
# The server would take these for its own, and try to join our group of trainers.
_TORCHRUN = ("TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")


async def _appears(file: Path) -> bool:
    """The server records as it frees a request's KV, which can be after it has answered."""
    for _ in range(round(_RECORDING_S / _POLL_S)):
        if file.exists():
            return True
        await asyncio.sleep(_POLL_S)
    return False


class Recipe(msgspec.Struct, frozen=True):
    """All that a sample depends on, besides its prompt."""

    version: int
    model: str
    layers: tuple[int, ...]
    max_new_tokens: int
    temperature: float


@dataclasses.dataclass(frozen=True)
class Cache:
    """A sample's file is named for its prompt, so prompts can be added or reordered later."""

    folder: Path
    recipe: Recipe
    most_bytes: int
    token_bytes: int

    @property
    def profile(self) -> Path:
        """The step costs of the server that answered."""
        return self.folder / "cost.json"

    def open(self) -> None:
        file = self.folder / "recipe.json"
        if not file.exists():
            file.write_bytes(msgspec.json.encode(self.recipe))
        try:
            found = msgspec.json.decode(file.read_bytes(), type=Recipe)
        except msgspec.DecodeError as error:
            raise CommandError(f"{file} is damaged ({error}): give another --cache.") from None
        for name, value in msgspec.structs.asdict(self.recipe).items():
            if (theirs := getattr(found, name)) != value:
                raise CommandError(
                    f"{self.folder} was made with {name} {theirs}, not {value}: "
                    "give another --cache."
                )

    def request(self, name: str, prompt: Sequence[int]) -> Request:
        number = int.from_bytes(hashlib.blake2b(repr(list(prompt)).encode()).digest()) % 10**12
        recipe = self.recipe
        return Request(
            name,
            prompt,
            recipe.max_new_tokens,
            temperature=recipe.temperature,
            seed=number,
            rid=str(number),
        )

    def path(self, request: Request) -> Path:
        return self.folder / f"{request.rid}{SUFFIX}"

    def size(self, request: Request) -> int:
        """Of its file. Until there is one, the most that it could take."""
        if (path := self.path(request)).exists():
            return path.stat().st_size
        tokens = len(request.input_ids) + request.max_new_tokens
        return 1024 + tokens * (self.token_bytes + 8)


def collect(
    cache: Cache, requests: Sequence[Request], flags: Sequence[str], concurrency: int
) -> list[Path]:
    """The samples for `requests`, as far as the cache has room. Only missing ones are made."""
    cache.open()
    missing = [request for request in requests if not _is_settled(cache, request)]
    room = cache.most_bytes - sum(file.stat().st_size for file in cache.folder.glob(f"*{SUFFIX}"))
    if missing and cache.size(missing[0]) <= room:
        needed = min(room, sum(map(cache.size, missing)))
        if needed > (free := shutil.disk_usage(cache.folder).free):
            raise CommandError(
                f"The cache may grow by {needed / 1e9:.1f} GB, but {cache.folder} has "
                f"{free / 1e9:.1f} GB free: lower --cache-gb, or give another --cache."
            )
        longest = max(len(request.input_ids) + request.max_new_tokens for request in missing)
        pool = max(2 * longest, min(MOST_KV_TOKENS, concurrency * longest))
        server = _server(cache, ["--max-total-tokens", str(pool), *flags])
        with launch.supervising([server]):
            launch.bring_up([server])
            asyncio.run(_Answering(cache, Client(server.url), missing, room).run(concurrency))
    if left := sum(not _is_settled(cache, request) for request in requests):
        say(f"{left} prompts are left out: --cache-gb has no room for them.", stderr=True)
    return [cache.path(request) for request in requests if cache.path(request).exists()]


def _is_settled(cache: Cache, request: Request) -> bool:
    return cache.path(request).exists() or cache.path(request).with_suffix(".empty").exists()


def _server(cache: Cache, flags: Sequence[str]) -> Server:
    ours = ["--speculative-algorithm", ALGORITHM, "--spectre-role", "target"]
    ours += ["--spectre-record-path", str(cache.folder.resolve())]
    ours += ["--spectre-record-layers", ",".join(map(str, cache.recipe.layers))]
    ours += ["--spectre-cost-profile", str(cache.profile)]
    env: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_TORCHRUN)}
    if "TORCHELASTIC_RUN_ID" in env:
        env["OMP_NUM_THREADS"] = None  # torchrun's share for one trainer; the others are waiting
    return Server(cache.recipe.model, [*ours, *flags], log=cache.folder / "target.log", env=env)


class _Answering:
    def __init__(self, cache: Cache, client: Client, requests: list[Request], room: int) -> None:
        self._cache, self._client, self._room = cache, client, room
        self._waiting, self._total = requests[::-1], len(requests)
        self._answers = self._tokens = 0

    async def run(self, concurrency: int) -> None:
        def detail() -> str:
            return f"{self._answers} of {self._total} answers, {self._tokens} tokens"

        with progress("The target answers the prompts", detail):
            await together(self._work() for _ in range(concurrency))

    async def _work(self) -> None:
        cache = self._cache
        async with open_session() as session:
            while self._waiting and (reserved := cache.size(self._waiting[-1])) <= self._room:
                request = self._waiting.pop()
                self._room -= reserved
                answer = await generate(session, self._client, request, stream=False)
                if len(answer.output_ids) < 2:  # it ended in its prefill: there is nothing to draft
                    cache.path(request).with_suffix(".empty").touch()
                elif await _appears(cache.path(request)):
                    self._room -= cache.size(request)
                else:
                    raise CommandError(f"No states were recorded: see {cache.folder}/target.log.")
                self._room += reserved  # not before the wait, or other workers would take it
                self._answers += 1
                self._tokens += len(answer.output_ids)
