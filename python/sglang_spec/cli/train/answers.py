"""Has a real server answer the prompts, and for a head record its hidden states as it does."""

import argparse
import asyncio
import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from filelock import FileLock

from sglang_spec.cli import launch
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request, generate, open_session
from sglang_spec.cli.load import together
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import progress, say
from sglang_spec.config.options import ALGORITHM
from sglang_spec.dspark.features import SUFFIX, Sample

FORMAT_VERSION = 1
MOST_KV_TOKENS = 2**16  # the server keeps the states of its whole pool in RAM
MOST_PROMPT_TOKENS = 4096
_RECORDING_S, _POLL_S = 30, 0.05
_EMPTY = ".empty"
_OWN_FILE = re.compile(r"\d+\.(safetensors|empty|partial)|recipe\.json|lock|target\.log")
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
    layers: tuple[int, ...]  # with none, a sample has only its tokens
    max_new_tokens: int
    temperature: float


@dataclasses.dataclass(frozen=True)
class Cache:
    """A sample's file is named for its prompt, so prompts can be added or reordered later."""

    folder: Path
    recipe: Recipe
    most_bytes: int
    token_bytes: int

    @classmethod
    def of(cls, args: argparse.Namespace, layers: tuple[int, ...], token_bytes: int) -> "Cache":
        recipe = Recipe(FORMAT_VERSION, args.model, layers, args.max_new_tokens, args.temperature)
        folder = args.cache or args.output / "cache"
        return cls(folder, recipe, int(args.cache_gb * 1e9), token_bytes)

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

    def discard(self) -> None:
        """Deletes only the files that a cache of this recipe has."""
        with contextlib.suppress(OSError):  # there is no cache, or the folder has other files too
            if (self.folder / "recipe.json").read_bytes() == msgspec.json.encode(self.recipe):
                for file in self.folder.iterdir():
                    if _OWN_FILE.fullmatch(file.name):
                        file.unlink()
                self.folder.rmdir()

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

    def missing(self, requests: Sequence[Request]) -> list[Request]:
        """Those that have neither a sample, nor a mark that their answer was too short for one."""
        settled = {file.stem for file in self.folder.iterdir() if file.suffix in (SUFFIX, _EMPTY)}
        return [request for request in requests if request.rid not in settled]

    def room_for(self, missing: Sequence[Request]) -> int:
        """The bytes that are left, or 0 if not even the first fits."""
        room = self.most_bytes - sum(file.stat().st_size for file in self.folder.glob(f"*{SUFFIX}"))
        if not missing or self.size(missing[0]) > room:
            return 0
        needed = min(room, sum(map(self.size, missing)))
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise CommandError(
                f"The cache may grow by {needed / 1e9:.1f} GB, but {self.folder} has "
                f"{free / 1e9:.1f} GB free: lower --cache-gb, or give another --cache."
            )
        return room


def askable(requests: Sequence[Request], window: int | None) -> list[Request]:
    """Without repeats, and without those that are too long. `window` is the model's, if known."""
    if not requests:
        return []
    longest = MOST_PROMPT_TOKENS
    if window:
        longest = min(longest, window - requests[0].max_new_tokens - 1)
    if longest < 1:
        raise CommandError("--max-new-tokens leaves no room for a prompt in this model's window.")
    if long := [request.name for request in requests if len(request.input_ids) > longest]:
        say(f"Left out, being over {longest} tokens: {len(long)}, first {long[0]}.", stderr=True)
    return list({r.rid: r for r in requests if len(r.input_ids) <= longest}.values())


def collect(
    cache: Cache,
    requests: Sequence[Request],
    flags: Sequence[str],
    concurrency: int,
    running: Client | None = None,
) -> list[Path]:
    """The samples for `requests`, as far as the cache has room. Only missing ones are made.

    They are made by the server that is `running`, or else by one that is launched with `flags`.
    """
    cache.folder.mkdir(parents=True, exist_ok=True)
    # Of several processes, the first has the target answer, and the others find it done.
    with FileLock(cache.folder / "lock"):
        cache.open()
        missing = cache.missing(requests)
        if room := cache.room_for(missing):
            servers = [] if running else [_server(cache, missing, flags, concurrency)]
            with launch.supervising(servers):
                launch.bring_up(servers)
                client = running or Client(servers[0].url)
                asyncio.run(_answer(cache, client, missing, room, concurrency))
    if left := len(cache.missing(requests)):
        say(f"{left} prompts are left out: --cache-gb has no room for them.", stderr=True)
    return [cache.path(request) for request in requests if cache.path(request).exists()]


def _server(cache: Cache, asked: list[Request], flags: Sequence[str], concurrency: int) -> Server:
    longest = max(len(request.input_ids) + request.max_new_tokens for request in asked)
    pool = max(2 * longest, min(MOST_KV_TOKENS, concurrency * longest))
    ours = ["--speculative-algorithm", ALGORITHM, "--spectre-role", "target"]
    ours += ["--spectre-record-path", str(cache.folder.resolve())]
    ours += ["--spectre-record-layers", ",".join(map(str, cache.recipe.layers))]
    ours += ["--spectre-cost-profile", str(cache.profile)]
    env: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_TORCHRUN)}
    if "TORCHELASTIC_RUN_ID" in env:
        env["OMP_NUM_THREADS"] = None  # torchrun's share for one trainer; the others are waiting
    flags = [*(ours if cache.recipe.layers else ()), "--max-total-tokens", str(pool), *flags]
    return Server(cache.recipe.model, flags, log=cache.folder / "target.log", env=env)


def _save_tokens(path: Path, prompt: Sequence[int], answer: Sequence[int]) -> None:
    tokens = torch.tensor([*prompt, *answer])
    Sample(tokens, torch.tensor(len(prompt)), torch.empty(0), torch.empty(0)).save(path)


async def _answer(
    cache: Cache, client: Client, requests: list[Request], room: int, concurrency: int
) -> None:
    waiting, answers, tokens = requests[::-1], 0, 0

    async def work() -> None:
        nonlocal room, answers, tokens
        while waiting and (reserved := cache.size(waiting[-1])) <= room:
            path = cache.path(request := waiting.pop())
            room -= reserved
            output = (await generate(session, client, request, stream=False)).output_ids
            if len(output) < 2:  # it ended in its prefill: there is nothing to draft
                path.with_suffix(_EMPTY).touch()
            else:
                if not cache.recipe.layers:
                    _save_tokens(path, request.input_ids, output)
                if not await _appears(path):
                    raise CommandError(f"No states were recorded: see {cache.folder}/target.log.")
                room -= cache.size(request)
            room += reserved  # not before the wait, or other workers would take it
            answers, tokens = answers + 1, tokens + len(output)

    label = "The target answers the prompts"
    with progress(label, lambda: f"{answers} of {len(requests)} answers, {tokens} tokens"):
        async with open_session() as session:
            await together(work() for _ in range(concurrency))
