"""sglang-spec beside its peers, on the same cores and prompts, one request at a time.

    python benchmark/peers.py --prompts question.jsonl --llama-cpp DIR

DIR is llama.cpp's source, with `llama-server` and `llama-quantize` built in `build/bin`. An engine
that has several settings is screened on a small sample, and its best runs on another. Finished runs
are kept in --out, so the same command goes on after an interruption.
"""

import argparse
import contextlib
import dataclasses
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import engines
import limits
import msgspec
from huggingface_hub import hf_hub_download

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import metrics
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.bench.summary import Spread
from sglang_spec.cli.generate import Request
from sglang_spec.cli.servers import Server
from sglang_spec.cli.terminal import say, show_table

OURS, PLAIN = "sglang-spec", "SGLang, plain"
NGRAM = ("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "4")
PRECISIONS = ("BF16", "Q8_0", "Q4_K_M")
DRAFTING = ((2, 0), (3, 0), (3, 0.5), (7, 0.5))  # the most drafts, and their least probability
# The seed, the number of requests, the longest answer and the longest prompt.
WARM_UP, SCREENING, FINAL = (2, 1, 12, 60), (1, 3, 24, 60), (0, 6, 48, 200)

Start = Callable[[], contextlib.AbstractContextManager[engines.Ask]]


class Run(msgspec.Struct):
    engine: str
    setting: str
    repeat: int | None  # None in the screening
    metrics: metrics.Metrics
    outputs: list[list[int]]


def sglang_servers(setup: launch.Launch) -> dict[str, list[Server]]:
    shared = dataclasses.replace(setup, cores=cores.Cores(setup.cores.total, setup.cores.total))
    return {
        OURS: [shared.target(), shared.drafter()],
        PLAIN: [shared.plain()],
        "SGLang, NGRAM": [shared.plain_total(NGRAM)],
    }


def gguf(model: str, precision: str, source: Path, out: Path) -> str:
    file = out / f"{Path(model).name}-{precision}.gguf"
    if not file.exists():
        part = file.with_suffix(".part")
        if precision == "BF16":
            folder = Path(hf_hub_download(model, "model.safetensors")).parent
            command = [sys.executable, source / "convert_hf_to_gguf.py", folder]
            command += ["--outtype", "bf16", "--outfile", part]
        else:
            whole = gguf(model, "BF16", source, out)
            command = [source / "build/bin/llama-quantize", whole, part, precision]
        subprocess.run(command, check=True, capture_output=True)
        part.rename(file)
    return str(file)


def llama_cpp(setup: launch.Launch, source: Path, out: Path) -> Iterator[tuple[str, dict]]:
    def start(precision: str, *flags: str) -> Start:
        weights = gguf(setup.model, precision, source, out)
        command = [str(source / "build/bin/llama-server"), "-m", weights, *flags]
        log, threads = setup.logs / "llama-server.log", len(setup.cores.total)
        return functools.partial(engines.llama_cpp, command, threads, log)

    drafter = ("--spec-draft-model", gguf(setup.draft_model, "Q8_0", source, out))  # as ours
    drafter += ("--spec-type", "draft-simple")
    names = [f"--spec-draft-n-max {most} --spec-draft-p-min {least}" for most, least in DRAFTING]
    for precision in PRECISIONS:
        yield f"llama.cpp {precision}, plain", {"": start(precision)}
        settings = {name: start(precision, *drafter, *name.split()) for name in names}
        yield f"llama.cpp {precision}, with the drafter", settings


class Race:
    def __init__(self, file: Path, draw: Callable[..., list[Request]]) -> None:
        self._file, self._draw = file, draw
        self.runs = msgspec.json.decode(file.read_bytes(), type=list[Run]) if file.exists() else []

    def run(self, engine: str, setting: str, start: Start, repeat: int | None) -> Run:
        for run in self.runs:
            if (run.engine, run.setting, run.repeat) == (engine, setting, repeat):
                return run
        with start() as ask:
            ask(self._draw(*WARM_UP))
            answers = ask(self._draw(*(SCREENING if repeat is None else FINAL)))
        run = Run(
            engine, setting, repeat, metrics.measure(answers), [a.output_ids for a in answers]
        )
        say(f"{engine} {setting}: {_decoding(run):.1f} tokens/s", stderr=True)
        self.runs.append(run)
        self._file.write_bytes(msgspec.json.encode(self.runs))
        return run

    def best(self, engine: str, settings: dict[str, Start]) -> str:
        if len(settings) == 1:
            return next(iter(settings))
        runs = (self.run(engine, *setting, None) for setting in settings.items())
        return max(runs, key=_decoding).setting

    def show(self) -> None:
        finals: dict[str, list[Run]] = {}
        for run in self.runs:
            if run.repeat is not None:
                finals.setdefault(run.engine, []).append(run)
        rows, reference = [], finals[PLAIN][0].outputs
        for engine, runs in finals.items():
            same = min(sum(map(list.__eq__, run.outputs, reference)) for run in runs)
            leads = [_decoding(a) / _decoding(b) for a, b in zip(finals[OURS], runs, strict=True)]
            speeds = [*map(_decoding, runs)], [run.metrics.tokens_per_s for run in runs]
            cells = (*map(_spread, speeds), _spread(leads, 2), f"{same} of {len(reference)}")
            rows.append((engine, runs[0].setting, *cells))
        header = ("Engine", "Best setting", "Decoding", "End to end", "Our lead", "Same answers")
        show_table("Tokens/s", header, rows)


def _decoding(run: Run) -> float:
    return run.metrics.user_tokens_per_s


def _spread(values: Sequence[float], digits: int = 1) -> str:
    spread = Spread.of(values)
    return f"{spread.median:.{digits}f} ({spread.low:.{digits}f}-{spread.high:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("build/peers"))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    (logs := args.out / "logs").mkdir(parents=True, exist_ok=True)
    setup = launch.Launch(models.DEFAULT_MODEL, models.DEFAULT_DRAFT_MODEL, cores.choose(), logs)
    pool, encode = prompts.read_prompts(args.prompts), models.Tokenizer(setup.model).encode

    def draw(seed: int, count: int, tokens: int, longest: int) -> list[Request]:
        return sample(pool, count, encode, SampleSettings(seed, tokens, max_prompt_tokens=longest))

    servers, race = sglang_servers(setup), Race(args.out / "runs.json", draw)
    entries = [(name, "", functools.partial(engines.sglang, *own)) for name, own in servers.items()]
    for engine, settings in llama_cpp(setup, args.llama_cpp, args.out):
        best = race.best(engine, settings)
        entries.append((engine, best, settings[best]))
    with launch.supervising([server for own in servers.values() for server in own]):
        for repeat in range(args.repeats):
            for entry in entries[:: -1 if repeat % 2 else 1]:  # so that drift favours none
                race.run(*entry, repeat)
    if args.repeats:
        race.show()
    say(f"The cores read {limits.bandwidth(setup.cores.total) / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
