"""Runs the bundle's stages, each in a process of its own, and keeps the evidence as it comes."""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmark.paced.rig import READY

from . import toolkit

ROOT = Path(__file__).parents[2]
FORMAT_VERSION = 2
GRACE_S = 10  # for an interrupted stage to write its report
SAVE_PERIOD_S = 5
NOT_RUN = {"test/gpu/test_servers.py": "MoE models need all of sgl_kernel."}
_PAIR = "test/gpu/test_pair.py"
TESTS = {
    "kernels": ["test/gpu", *(f"--ignore={file}" for file in (_PAIR, *NOT_RUN))],
    **{f"pair-{name}": [_PAIR, "-k", name] for name in ("flashinfer", "fa3", "triton", "cpu")},
}
# The paced rig's arguments: the models that run on the GPU, and the cases.
SPEEDS = {
    "speed-drafter": ("drafter", "on,tenants"),
    "speed-target": ("target", "stock,standalone,on"),
    "speed-pair": ("target,drafter", "on"),
}
COMPILE = "compile"


class Stage:
    """Its command may write a JUnit report in `folder`, and print rows of JSON."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._folder, self._log, self._started_at = folder, folder / "stage.log", time.monotonic()
        self._seconds: float | None = None
        self._is_cut = False
        with self._log.open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": subprocess.STDOUT}
            env = os.environ | {"TMPDIR": str(folder)}
            self._process = subprocess.Popen(command, cwd=ROOT, env=env, **streams)

    @property
    def is_over(self) -> bool:
        if self._seconds is None and self._process.poll() is not None:
            self._seconds = time.monotonic() - self._started_at
        return self._seconds is not None

    @property
    def is_held(self) -> bool:
        """It has launched its servers, and waits to have the device to itself."""
        return not (self.is_over or self._process.stdin.closed) and READY in self.output()

    def release(self) -> None:
        self._process.stdin.close()

    def cut(self) -> None:
        """Its servers do not outlive it."""
        self._is_cut = not self.is_over
        self._process.send_signal(signal.SIGINT)

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        self._process.kill()
        self._process.wait()

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def result(self) -> dict:
        status = "failed" if self.is_over and self._process.returncode else "passed"
        status = "timed out" if self._is_cut else status if self.is_over else "started"
        result = {"status": status, "seconds": self._seconds and round(self._seconds)}
        if tests := _tests(self._folder / "junit.xml"):
            result["tests"] = tests
            if status == "passed" and all(test["status"] == "skipped" for test in tests.values()):
                result["status"] = "skipped"
        lines = self.output().split("\n")[:-1]
        if rows := [json.loads(line) for line in lines if line.startswith('{"case"')]:
            result["rows"] = rows
        return result


def _tests(report: Path) -> dict[str, dict]:
    tests = {}
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
            test = tests[f"{case.get('file')}::{case.get('name')}"] = {"status": "passed"}
            test |= {figure.get("name"): figure.get("value") for figure in case.iter("property")}
            for tag, status in (("skipped", "skipped"), ("failure", "failed"), ("error", "failed")):
                if (found := case.find(tag)) is not None:
                    test |= {"status": status, "why": found.get("message")[:2000]}
    return tests


def command_of(stage: str, folder: Path, more: list[str]) -> list[str]:
    if stage == COMPILE:
        return ["-m", "benchmark.bundle.toolkit"]
    if stage in TESTS:
        reports = [f"--junitxml={folder}/junit.xml", "-o", "junit_family=xunit1", "--tb=short"]
        reports.append("--maxfail=3")  # the stages that measure speed are waiting
        return ["-m", "pytest", *TESTS[stage], *reports, f"--basetemp={folder}/files"]
    real, cases = SPEEDS[stage]
    sizes = ["--gpu", real, "--users", "4", "--repeats", "1", "--settle", "0"]
    if not torch.cuda.is_available():  # a rehearsal
        sizes = ["--batches", "2", "--prompt", "16", "--tokens", "32", "--repeats", "1"]
        cases = cases.replace(",standalone", "")
    arguments = ["--hold", "--out", str(folder), "--cases", cases, *sizes, *more]
    return ["-m", "benchmark.paced", *arguments]


def advance(stages: dict[str, Stage]) -> None:
    """All start together, since that is mostly importing and compiling. Timing goes in turn."""
    held = [stage for stage in stages.values() if stage.is_held]
    if held and all(stage.is_over or stage in held for stage in stages.values()):
        held[0].release()


def _save(results: dict, stages: dict[str, Stage], logs: Path, output: Path) -> None:
    """Each file is replaced whole, so a command that is killed leaves the last good one."""
    for name, stage in stages.items():
        if (result := stage.result())["status"] != results["stages"][name]["status"]:
            print(f"{name}: {result['status']}", flush=True)
        results["stages"][name] = result
    (partial := output / "partial").write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(output / "gpu-results.json")
    with tarfile.open(partial, "w:gz") as archive:
        for path in (*logs.rglob("*.log"), *logs.glob("*/paced-*.json")):
            with contextlib.suppress(FileNotFoundError):
                archive.add(path, path.relative_to(logs))
    partial.replace(output / "gpu-logs.tar.gz")


def main() -> int:
    everything = [COMPILE, *TESTS, *SPEEDS]
    parser = argparse.ArgumentParser("run", description=__doc__)
    usual = [COMPILE, *TESTS, "speed-target"]  # with the others, they would not fit 80 GB
    parser.add_argument("--stages", nargs="+", choices=everything, default=usual)
    parser.add_argument("--seconds", type=float, default=540, help="For all (default %(default)s).")
    parser.add_argument("--output", type=Path, required=True, help="The results' folder.")
    parser.add_argument("--commit", help=argparse.SUPPRESS)
    parser.add_argument("--started-at", type=float, default=time.time(), help=argparse.SUPPRESS)
    parser.epilog = "Other arguments go to the paced rig, in the stages that measure speed."
    args, more = parser.parse_known_args()
    gpu = torch.cuda.is_available() and torch.cuda.get_device_name()
    logs = Path(tempfile.mkdtemp(prefix="logs-", dir=ROOT))
    os.environ |= toolkit.environment(logs) | {
        "HF_HUB_OFFLINE": "1",
        "NUMBA_CACHE_DIR": str(ROOT / "compiled"),  # so that all servers share our loops
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_SPEC_CPU_AS_GPU": "1",
        "FLASHINFER_USE_CUDA_NORM": "1",  # its default needs the CuTe DSL, which does not travel
        "SGLANG_FLASHINFER_USE_PAGED": "1",  # or prefills need more kernels, slow to compile
    }
    packages = ("sglang", "flashinfer-python", "torch", "triton", "transformers")
    results = {
        "version": FORMAT_VERSION,
        "commit": args.commit,
        "device": gpu or "cpu",
        "software": {"python": platform.python_version()}
        | {p: metadata.version(p) for p in packages},
        "not_run": NOT_RUN,
        "stages": {stage: {"status": "not run"} for stage in everything},
    }
    args.output.mkdir(parents=True, exist_ok=True)
    stages = {}
    for name in (name for name in args.stages if gpu or name != COMPILE):
        (folder := logs / name).mkdir()
        stages[name] = Stage([sys.executable, *command_of(name, folder, more)], folder)
    deadline, save_at = args.started_at + args.seconds, 0.0
    while time.time() < deadline and not all(stage.is_over for stage in stages.values()):
        advance(stages)
        if time.time() > save_at:
            _save(results, stages, logs, args.output)
            save_at = time.time() + SAVE_PERIOD_S
        time.sleep(0.25)
    for stage in stages.values():
        stage.cut()
    deadline = time.monotonic() + GRACE_S
    for stage in stages.values():
        stage.end(deadline)
    _save(results, stages, logs, args.output)
    for name, stage in stages.items():
        print(f"== {name}", *stage.output().splitlines()[-14:], sep="\n")
    print(f"The results and the logs are in {args.output}.")
    if not gpu:
        print("PyTorch sees no GPU here, so this was only a rehearsal, with small shapes.")
    return int(not {results["stages"][name]["status"] for name in stages} <= {"passed", "skipped"})


if __name__ == "__main__":
    sys.exit(main())
