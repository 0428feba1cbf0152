"""Runs the bundle's stages, each in a process of its own, and writes one results file."""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

from . import toolkit

ROOT = Path(__file__).parents[2]
FORMAT_VERSION = 1
TESTS_SHARE = 0.6  # of the time. The rest is for the step times, which need the device alone.
GRACE_S = 10  # for an interrupted stage to write its report
LOG_LINES = 60
NOT_RUN = {"test/gpu/test_servers.py": "FlashAttention 3 and MoE models need all of sgl_kernel."}
_PAIR = "test/gpu/test_pair.py"
TESTS = {
    "kernels": ["test/gpu", *(f"--ignore={file}" for file in (_PAIR, *NOT_RUN))],
    **{f"pair-{backend}": [_PAIR, "-k", backend] for backend in ("flashinfer", "triton", "cpu")},
}
COMPILE, STEP_TIMES = "compile", "step-times"


def run_stage(command: list[str], folder: Path, deadline: float) -> dict:
    """The command may write a JUnit report, or rows of JSON, in `folder`."""
    started_at = time.monotonic()
    if started_at >= deadline:
        return {"status": "timed out", "why": "No time was left to start it."}
    with (folder / "stage.log").open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
    try:
        status = "failed" if process.wait(deadline - started_at) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        process.kill()  # its servers do not outlive it
        process.wait()
    result = {"status": status, "seconds": round(time.monotonic() - started_at)}
    if tests := _tests(folder / "junit.xml"):
        result["tests"] = tests
        if status == "passed" and all(test["status"] == "skipped" for test in tests.values()):
            result["status"] = "skipped"
    if (rows := folder / "rows.jsonl").exists():
        result["rows"] = [json.loads(line) for line in rows.read_text().splitlines()]
    if status != "passed":
        logs = {str(log.relative_to(folder)): _tail(log) for log in sorted(folder.rglob("*.log"))}
        result["logs"] = logs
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


def _tail(log: Path) -> list[str]:
    return [line[:300] for line in log.read_text(errors="replace").splitlines()[-LOG_LINES:]]


def command_of(stage: str, folder: Path) -> list[str]:
    if stage == COMPILE:
        return ["-m", "benchmark.bundle.toolkit"]
    if stage == STEP_TIMES:
        return ["-m", "benchmark.bundle.step_times", str(folder), str(folder / "rows.jsonl")]
    reports = [f"--junitxml={folder}/junit.xml", "-o", "junit_family=xunit1", "--tb=short"]
    return ["-m", "pytest", *TESTS[stage], *reports, f"--basetemp={folder}/files"]


def main() -> int:
    everything = [COMPILE, *TESTS, STEP_TIMES]
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=everything, default=everything)
    parser.add_argument("--seconds", type=float, default=540, help="For all (default %(default)s).")
    parser.add_argument("--output", type=Path, required=True, help="The results file's folder.")
    parser.add_argument("--commit", help=argparse.SUPPRESS)
    args, started_at = parser.parse_args(), time.monotonic()
    gpu = torch.cuda.is_available() and torch.cuda.get_device_name()
    logs = Path(tempfile.mkdtemp(prefix="logs-", dir=ROOT))
    os.environ |= toolkit.environment(logs) | {
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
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
    path, lock = args.output / "gpu-results.json", threading.Lock()

    def record(stage: str, result: dict) -> None:
        with lock:
            results["stages"][stage] = result
            path.write_text(json.dumps(results, indent=1) + "\n")
            print(
                f"{time.monotonic() - started_at:4.0f} s  {stage}: {result['status']}", flush=True
            )

    def run(stage: str, share: float = 1.0) -> None:
        if stage == COMPILE and not gpu:
            return record(stage, {"status": "skipped", "why": "needs a CUDA GPU"})
        (folder := logs / stage).mkdir()
        record(stage, {"status": "started"})
        command = [sys.executable, *command_of(stage, folder)]
        record(stage, run_stage(command, folder, started_at + share * args.seconds))

    timed, tests = STEP_TIMES in args.stages, set(args.stages) - {STEP_TIMES}
    # Together, since most of their time goes on importing and compiling.
    with ThreadPoolExecutor(len(everything)) as pool:
        list(pool.map(lambda stage: run(stage, TESTS_SHARE if timed else 1.0), tests))
    if timed:
        run(STEP_TIMES)
    print(f"The results are in {path}, and whole logs in {logs}.")
    if not gpu:
        print("PyTorch sees no GPU here, so this was only a rehearsal, with small shapes.")
    statuses = {results["stages"][stage]["status"] for stage in args.stages}
    return int(not statuses <= {"passed", "skipped"})


if __name__ == "__main__":
    sys.exit(main())
