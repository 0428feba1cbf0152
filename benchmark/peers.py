"""sglang-spec beside its peers, on the same cores, weights, precision and prompts.

    python benchmark/peers.py --prompts question.jsonl --llama-cpp DIR

DIR is llama.cpp's source, with `llama-server` built in `build/bin`. Every setting is screened on a
small sample. At each load, each engine's best then runs on another sample. Finished runs are kept
in --out, so the same command goes on after an interruption.
"""

import argparse
import contextlib
import dataclasses
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import engines
import msgspec
from huggingface_hub import hf_hub_download

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.bench.summary import Spread
from sglang_spec.cli.generate import Request
from sglang_spec.cli.terminal import say, show_table

USERS = (1, 4, 16)
PLAIN = "SGLang, plain"
# By users: requests, the longest answer, and the longest prompt.
SCREENING = {1: (3, 32, 80), 4: (4, 24, 60), 16: (16, 12, 60)}
FINAL = {1: (6, 64, None), 4: (4, 64, 80), 16: (16, 32, 80)}


@dataclasses.dataclass(frozen=True)
class Setting:
    engine: str
    name: str
    start: Callable[[], contextlib.AbstractContextManager[engines.Ask]]
    users: tuple[int, ...] = USERS


class Run(msgspec.Struct):
    engine: str
    setting: str
    users: int
    repeat: int | None  # None in the screening
    metrics: metrics.Metrics
    outputs: list[list[int]]

    @property
    def speed(self) -> float:
        """Under load, decoding cannot be told apart from prefill in every engine."""
        return self.metrics.user_tokens_per_s if self.users == 1 else self.metrics.tokens_per_s


def sglang_settings(setup: launch.Launch) -> Iterator[Setting]:
    def pair(target: tuple[int, ...], drafter: tuple[int, ...]):
        placed = dataclasses.replace(setup, cores=cores.Cores(target, drafter))
        return engines.sglang(placed.target(), placed.drafter())

    def alone(*flags: str):
        return engines.sglang(setup.plain_total(flags))

    yield Setting(PLAIN, "", alone)
    own = setup.cores
    yield Setting("sglang-spec, cores shared", "", functools.partial(pair, own.total, own.total))
    apart = functools.partial(pair, own.target, own.drafter)
    yield Setting("sglang-spec, cores apart", "", apart, (1,))
    for rows, users in ((2, (4, 16)), (4, USERS), (12, (1, 4))):
        flags = f"--speculative-algorithm NGRAM --speculative-num-draft-tokens {rows}".split()
        yield Setting("SGLang, NGRAM", f"{rows} rows", functools.partial(alone, *flags), users)


def llama_cpp_settings(setup: launch.Launch, source: Path, out: Path) -> Iterator[Setting]:
    def converted(model: str, kind: str) -> str:
        file = out / f"{Path(model).name}-{kind}.gguf"
        if not file.exists():
            folder = Path(hf_hub_download(model, "model.safetensors")).parent
            command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", file]
            subprocess.run([*command, "--outtype", kind], check=True, capture_output=True)
        return str(file)

    def setting(engine: str, name: str, *more: str) -> Setting:
        command = [str(source / "build/bin/llama-server"), "-m", converted(setup.model, "bf16")]
        command += [*name.split(), *more]
        log, threads = setup.logs / "llama-server.log", len(setup.cores.total)
        return Setting(engine, name, functools.partial(engines.llama_cpp, command, threads, log))

    yield from (setting("llama.cpp, plain", f"-fa {flash}") for flash in ("on", "off"))
    drafter = ("--spec-draft-model", converted(setup.draft_model, "q8_0"))  # 8 bits, as ours
    drafter += ("--spec-type", "draft-simple")
    tries = ((1, 0, USERS), (3, 0, USERS), (3, 0.5, (1, 4)), (7, 0, (1,)), (7, 0.5, (1,)))
    for longest, least, users in tries:
        name = f"--spec-draft-n-max {longest} --spec-draft-p-min {least}"
        yield dataclasses.replace(setting("llama.cpp, draft model", name, *drafter), users=users)


def hugging_face_settings(setup: launch.Launch) -> Iterator[Setting]:
    start = functools.partial(engines.hugging_face, setup.model, setup.draft_model)
    yield Setting("transformers, plain", "", functools.partial(start, None))
    for longest, least in ((20, 0.4), (4, 0.4), (3, 0.0)):
        drafting = {"num_assistant_tokens": longest, "assistant_confidence_threshold": least}
        name = f"{longest} drafts, confidence {least}"
        yield Setting("transformers, assisted", name, functools.partial(start, drafting), (1,))


class Race:
    def __init__(self, file: Path, draw: Callable[..., list[Request]]) -> None:
        self._file, self._draw = file, draw
        self.runs = msgspec.json.decode(file.read_bytes(), type=list[Run]) if file.exists() else []

    def run(self, setting: Setting, loads: list[int], repeat: int | None) -> None:
        key = (setting.engine, setting.name, repeat)
        done = {run.users for run in self.runs if (run.engine, run.setting, run.repeat) == key}
        if not (loads := [users for users in loads if users not in done]):
            return
        seed, sizes = (1, SCREENING) if repeat is None else (0, FINAL)
        with setting.start() as ask:
            ask(self._draw(2, 2, 16, 60), 1)  # keeps first-use costs out
            for users in loads:
                answers = ask(self._draw(seed, *sizes[users]), users)
                outputs = [answer.output_ids for answer in answers]
                run = Run(*key[:2], users, repeat, metrics.measure(answers), outputs)
                say(f"{key}, {users} at a time: {run.speed:.1f} tokens/s", stderr=True)
                self.runs.append(run)
                self._file.write_bytes(msgspec.json.encode(self.runs))

    def loads_won(self, setting: Setting) -> list[int]:
        own = [run for run in self.runs if run.engine == setting.engine and run.repeat is None]
        best = {run.users: run.setting for run in sorted(own, key=lambda run: run.speed)}
        return [users for users in setting.users if best[users] == setting.name]

    def show(self, users: int) -> None:
        finals: dict[str, list[Run]] = {}
        for run in self.runs:
            if run.users == users and run.repeat is not None:
                finals.setdefault(run.engine, []).append(run)
        rows, reference = [], finals[PLAIN][0].outputs
        for engine, runs in finals.items():
            same = min(sum(map(list.__eq__, run.outputs, reference)) for run in runs)
            per_user = _spread([run.metrics.user_tokens_per_s for run in runs])
            whole = _spread([run.metrics.tokens_per_s for run in runs])
            rows.append((engine, runs[0].setting, per_user, whole, f"{same} of {len(reference)}"))
        header = ("Engine", "Best setting", "Per user", "End to end", "As plain SGLang's")
        show_table(f"Tokens/s, {users} at a time", header, rows)


def _spread(values: list[float]) -> str:
    spread = Spread.of(values)
    return f"{spread.median:.1f} ({spread.low:.1f}-{spread.high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("build/peers"))
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    (logs := args.out / "logs").mkdir(parents=True, exist_ok=True)
    setup = launch.Launch(models.DEFAULT_MODEL, models.DEFAULT_DRAFT_MODEL, cores.choose(), logs)
    pool, encode = prompts.read_prompts(args.prompts), models.Tokenizer(setup.model).encode

    def draw(seed: int, count: int, tokens: int, longest: int | None) -> list[Request]:
        return sample(pool, count, encode, SampleSettings(seed, tokens, max_prompt_tokens=longest))

    settings = [*llama_cpp_settings(setup, args.llama_cpp, args.out), *sglang_settings(setup)]
    settings += hugging_face_settings(setup)
    race = Race(args.out / "runs.json", draw)
    for setting in settings:
        race.run(setting, list(setting.users), None)
    for repeat in range(args.repeats):
        for setting in settings[:: -1 if repeat % 2 else 1]:  # so that drift favours none
            race.run(setting, race.loads_won(setting), repeat)
    for users in USERS if args.repeats else ():
        race.show(users)


if __name__ == "__main__":
    main()
