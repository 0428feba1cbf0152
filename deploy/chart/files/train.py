"""Runs `sglang-spec train drafter` on new logs, and brings every replica to the best adapter.

Takes a plan in JSON, then the command's words. Each run has a folder that is named for its start.
The file `current` beside them names the run whose adapter drafts, and launch.py reads it.
"""

import json
import shutil
import socket
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.main import main
from sglang_spec.cli.train.live import RunningDrafter

NAME_FORMAT, NAME_PATTERN = "%Y%m%d-%H%M%S-%f", "2*-*-*"
KEPT_RUNS = 10
POLL_S = 5
NO_GAIN = 1  # the command's status


class Replicas:
    def __init__(self, plan: dict) -> None:
        self._plan, self._runs = plan, Path(plan["runs"])

    def urls(self, which: str) -> list[str]:
        """Of the pods that are `ready`, or of `all`, which includes those that are starting."""
        host, port = self._plan[which], self._plan["port"]
        try:
            found = socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise CommandError(f"Found no pod of the drafter at {host}: {error}.") from None
        return sorted(f"http://{address}:{port}" for *_, (address, port) in found)

    def current(self) -> Path | None:
        note = self._runs / "current"
        name = note.read_text().strip() if note.exists() else ""
        return self._runs / name if name and (self._runs / name).is_dir() else None

    def record(self, folder: Path) -> None:
        (draft := self._runs / "next").write_text(f"{folder.name}\n")
        draft.replace(self._runs / "current")

    def recover(self) -> None:
        """A run may have been killed after it switched one pod, and before it told the others."""
        drafters = [RunningDrafter(url, self._plan["target"]) for url in self.urls("ready")]
        used = [self.current(), *(drafter.present() for drafter in drafters)]
        if ours := [f for f in used if f and f.parent == self._runs and f.is_dir()]:
            self.record(max(ours))
            self.switch("ready")

    def switch(self, which: str) -> None:
        """Waits for a pod that is starting, since it may have read `current` before it changed."""
        wanted, deadline = self.current(), time.monotonic() + self._plan["startupSeconds"]
        while wanted and (failures := self._try_switch(self.urls(which), wanted)):
            if time.monotonic() > deadline:
                raise CommandError(f"Not every pod drafts with {wanted}. {failures[0]}")
            time.sleep(POLL_S)

    def _try_switch(self, urls: list[str], wanted: Path) -> list[CommandError]:
        failures = []
        for url in urls:
            try:
                drafter = RunningDrafter(url, self._plan["target"])
                if drafter.present() != wanted:
                    drafter.switch_to(wanted)
            except CommandError as error:
                failures.append(error)
        return failures


def new_logs(plan: dict, current: Path | None) -> list[Path]:
    """The files that have been written to since the run of `current` began, the newest first."""
    files = [file for file in Path(plan["logs"]).glob(plan["files"]) if file.is_file()]
    if not files:
        raise CommandError(f"The volume of logs has no file that matches {plan['files']}.")
    if current:
        began = datetime.strptime(current.name, NAME_FORMAT).replace(tzinfo=UTC)
        files = [file for file in files if file.stat().st_mtime > began.timestamp()]
    return sorted(files, key=lambda file: file.stat().st_mtime, reverse=True)


def join(files: list[Path], room: int, joined: Path) -> None:
    """Takes at most `room` bytes, from the ends of the files, where the newest requests are."""
    parts = []
    for file in files:
        with file.open("rb") as log:
            if start := max(0, file.stat().st_size - room):
                log.seek(start - 1)
                log.readline()
            parts.append(log.read(room))
        room -= len(parts[-1])
        if start:
            print(f"Older requests are left out, from {file.name} back: see `logMegabytes`.")
            break
    joined.write_bytes(b"\n".join(reversed(parts)))


def train(replicas: Replicas, words: list[str]) -> int:
    """Beside one pod. If that goes away, the command goes on from its checkpoint beside another."""
    while True:
        url = replicas.urls("ready")[0]
        status = main([*words, f"--drafter-url={url}"])
        if status <= NO_GAIN or status > 128 or url in replicas.urls("ready"):
            return status


def run(plan: dict, words: list[str]) -> int:
    replicas, runs = Replicas(plan), Path(plan["runs"])
    output = runs / datetime.now(UTC).strftime(NAME_FORMAT)
    replicas.recover()
    if logs := new_logs(plan, replicas.current()):
        # The prompts stay off the adapters' volume, which the drafter mounts.
        with tempfile.TemporaryDirectory() as scratch:
            join(logs, plan["logMegabytes"] * 10**6, joined := Path(scratch, "requests.log"))
            files = [f"--prompts={joined}", f"--cache={scratch}/answers", f"--output={output}"]
            status = train(replicas, [*words, *files])
        if status > NO_GAIN:
            return status
        if status == 0:
            replicas.record(output)
    else:
        print("No log has been written to since the present adapter's run began.")
    replicas.switch("all")
    for old in set(sorted(runs.glob(NAME_PATTERN))[:-KEPT_RUNS]) - {replicas.current()}:
        shutil.rmtree(old)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(run(json.loads(sys.argv[1]), sys.argv[2:]))
    except CommandError as error:
        sys.exit(str(error))
