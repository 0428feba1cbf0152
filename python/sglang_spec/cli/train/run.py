"""What the runs for a head and for an adapter share. Under torchrun every process runs this."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import distributed

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.files import write_json
from sglang_spec.cli.terminal import progress, say
from sglang_spec.training.loop import Loop, rank_and_count

PLAN_FILE, REPORT_FILE = "unfinished.json", "report.json"
FORMAT_VERSION = 1  # of the plan and of the report
MIN_ANSWERS, MOST_HELD_OUT = 8, 200


def require_enough(count: int, what: str) -> None:
    if count < MIN_ANSWERS:
        raise CommandError(f"Training takes {MIN_ANSWERS} {what}, and there are {count}.")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def leads() -> bool:
    """One process reports, and writes the files."""
    return rank_and_count()[0] == 0


@contextlib.contextmanager
def process_group() -> Iterator[torch.device]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=datetime.timedelta(hours=1))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


@dataclasses.dataclass(frozen=True)
class Output:
    """A run's folder. The plan's file stays in it until all is done."""

    folder: Path
    state_file: str = "unfinished.safetensors"

    def refuse_finished(self, weights_file: str) -> None:
        if (self.folder / weights_file).exists() and not (self.folder / PLAN_FILE).exists():
            raise CommandError(f"{self.folder} holds a finished model: give another --output.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise CommandError(
                f"Cannot write {error.filename or self.folder}: {error.strerror}."
            ) from None

    def keep_to_plan(self, settings: Mapping[str, object]) -> None:
        """A run goes on only with the settings that it began with."""
        plan = {"version": FORMAT_VERSION, **settings, "processes": rank_and_count()[1]}
        if (self.folder / self.state_file).exists():
            try:
                earlier = dict(json.loads((self.folder / PLAN_FILE).read_bytes()))
            except (OSError, ValueError, TypeError):
                earlier = {}
            if changed := [name for name in plan if earlier.get(name) != plan[name]]:
                raise CommandError(
                    f"The unfinished run in {self.folder} had other {changed[0]}: "
                    f"{earlier.get(changed[0])}. Repeat its command, or give another --output."
                )
        elif leads():
            write_json(self.folder / PLAN_FILE, plan)

    def train(self, loop: Loop, save_every_s: float) -> None:
        if loop.restore(self.folder / self.state_file) and leads():
            say(f"Going on from step {loop.step}.", stderr=True)
        steps = loop.schedule.steps
        shown = progress("Training", lambda: f"step {loop.step} of {steps}, loss {loop.loss:.3f}")
        with shown if leads() else contextlib.nullcontext():
            loop.run(self.folder / self.state_file, save_every_s)

    def write_report(self, report: Mapping[str, object]) -> None:
        write_json(self.folder / REPORT_FILE, {"version": FORMAT_VERSION, **report})

    def mark_finished(self) -> None:
        for name in (self.state_file, PLAN_FILE):
            (self.folder / name).unlink()
