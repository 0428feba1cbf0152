"""What `make gpu-bundle` chooses and how its parts travel. The checks inside need minutes."""

import os
import random
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

from benchmark.bundle import build, contents, stages

PYTHON = "{}.{}".format(*sys.version_info)
PART_BYTES = 4096


def test_requirements_travel_but_not_what_the_machine_has():
    names = {package.name.lower() for package in contents.required_by(contents.LIBRARIES, "3.12")}
    assert {"fastapi", "starlette", "anyio"} <= names
    assert not names & {"torch", "triton", "transformers", "sympy", "exceptiongroup"}


def test_a_compiled_package_is_for_one_python():
    compiled, pure = metadata.distribution("msgspec"), metadata.distribution("fastapi")
    other = f"3.{sys.version_info.minor + 1}"
    assert contents.runs_on(compiled, PYTHON)
    assert not contents.runs_on(compiled, other)
    assert contents.runs_on(pure, other)


@pytest.fixture
def bundle(tmp_path):
    """Its only stage prints the size of a file that does not compress."""
    (data := tmp_path / "data").write_bytes(random.Random(0).randbytes(3 * PART_BYTES))
    (code := tmp_path / "code").write_text(
        "import os; print(os.path.getsize(os.path.dirname(__file__) + '/data'))"
    )
    files = [(data, "benchmark/bundle/data"), (code, "benchmark/bundle/stages.py")]
    return lambda python: build.pack(files, tmp_path / "bundle", python, PART_BYTES)


def start(folder):
    env = os.environ | {"PYTHON": sys.executable, "TMPDIR": str(folder.parent)}
    return subprocess.run([folder / "run"], env=env, capture_output=True, text=True)


def test_parts_keep_to_the_limit_and_may_arrive_apart_or_damaged(bundle):
    *early, late = parts = bundle(PYTHON)
    assert [part.stat().st_size <= PART_BYTES for part in parts] == [True] * 4
    whole = late.read_bytes()
    late.write_bytes(whole[:-1])
    refused = start(late.parent)
    assert (refused.returncode, refused.stdout.split()) == (2, [f"{late.name}:", "FAILED"])
    for part in early:
        part.unlink()
    late.write_bytes(whole)
    assert start(late.parent).stdout == f"{3 * PART_BYTES}\n"


def test_another_python_is_refused_with_the_remedy(bundle):
    assert f"--python {PYTHON}" in start(bundle("3.99")[0].parent).stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", "passed"), ("1 / 0", "failed"), ("import time; time.sleep(60)", "timed out")],
)
def test_a_stage_keeps_its_rows_however_it_ends(tmp_path, ending, status):
    code = f"print(7, file=open({str(tmp_path / 'rows.jsonl')!r}, 'w'), flush=True); {ending}"
    seconds = 3 if status == "timed out" else 60
    deadline = time.monotonic() + seconds
    result = stages.run_stage([sys.executable, "-S", "-c", code], tmp_path, deadline)
    assert (result["status"], result["rows"]) == (status, [7])
    assert ("logs" in result) == (status != "passed")
