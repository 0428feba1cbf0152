"""The result file. A change that an older reader would misread needs a new VERSION."""

import contextlib
import datetime
import json
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from sglang_spec.cli.bench.metrics import Metrics, Percentiles, Timing
from sglang_spec.cli.cores import allowed_cpus
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.files import write_json
from sglang_spec.cli.load import Load

FORMAT = "sglang-spec-bench"
VERSION = 1

# Plain decoding on the same target hardware or the same total hardware, our target, or a stock
# server that speculates in its own way.
Kind = Literal["baseline", "total-baseline", "variant", "rival"]
_PATH = re.compile(r"""(?<![^\s="',])(?:file://|~)?/(?:[^/="',]*/)*([^/="',]+)/?""")
_SECRET_FLAG = re.compile(r"--[\w-]*(key|password|secret|token)")


class Mismatch(msgspec.Struct):
    request: str
    position: int  # leading tokens that agree with the baseline's


class TenantRun(msgspec.Struct):
    busy_share: float
    itl_s: Percentiles | None
    requests: list[Timing]  # those that finished while the target was under load
    mismatches: list[Mismatch]


class ServerRun(msgspec.Struct):
    """GET /spectre, over one run."""

    settings: dict[str, Any]
    counters: dict[str, int | float]  # the change
    estimates: dict[str, float | None]  # at the end
    drafters_up: int = 0


class Run(msgspec.Struct):
    arm: str
    kind: Kind
    load: Load
    repeat: int
    metrics: Metrics
    requests: list[Timing]
    mismatches: list[Mismatch]
    target: ServerRun | None = None
    drafters: list[ServerRun] = []
    tenants: TenantRun | None = None

    @property
    def all_mismatches(self) -> list[Mismatch]:
        return self.mismatches + (self.tenants.mismatches if self.tenants else [])


class ServerInfo(msgspec.Struct):
    """Only a server that we launched has flags, cores, memory and idle use."""

    model: str
    version: str | None = None
    hardware: str | None = None
    flags: list[str] | None = None
    cores: list[int] | None = None
    resident_bytes: int | None = None  # the most that was seen after a run
    idle_cores: float | None = None


def _machine() -> dict[str, Any]:
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": len(allowed_cpus()),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("sglang-spec", "sglang", "torch", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class Results(msgspec.Struct):
    format: str = FORMAT
    version: int = VERSION
    started: str = msgspec.field(default_factory=_now)
    complete: bool = False
    machine: dict[str, Any] = msgspec.field(default_factory=_machine)
    versions: dict[str, str] = msgspec.field(default_factory=_versions)
    settings: dict[str, Any] = {}
    servers: dict[str, ServerInfo] = {}
    runs: list[Run] = []

    @property
    def outputs_equal(self) -> bool:
        """A rival's answers are not ours to vouch for."""
        return not any(run.all_mismatches for run in self.runs if run.kind != "rival")

    def write(self, path: Path) -> None:
        write_json(path, self)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
        except OSError as error:
            raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise CommandError(f"{path} is not a result file: {error}.") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise CommandError(f"{path} was not written by `sglang-spec bench`.")
        if (version := document.get("version")) != VERSION:
            advice = "upgrade sglang-spec" if isinstance(version, int) else "it is damaged"
            raise CommandError(f"{path} has version {version!s:.20}, and not {VERSION}: {advice}.")
        try:
            return msgspec.convert(document, cls)
        except msgspec.ValidationError as error:
            raise CommandError(f"{path} is damaged: {error}.") from None


def shareable(value: Any) -> Any:
    """`value` as JSON's types, with every absolute path cut to its last part."""
    if isinstance(value, dict):
        return {key: shareable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if isinstance(value, str | Path):
        return _PATH.sub(r"\1", str(value))
    return value


def shareable_flags(flags: Sequence[str]) -> list[str]:
    shown = []
    for previous, flag in zip(["", *flags], flags, strict=False):
        name, equals, _ = flag.partition("=")
        if equals and _SECRET_FLAG.fullmatch(name):
            flag = f"{name}=(hidden)"
        elif _SECRET_FLAG.fullmatch(previous) and not flag.startswith("--"):
            flag = "(hidden)"
        shown.append(shareable(flag))
    return shown
