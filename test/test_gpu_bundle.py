"""What `make gpu-bundle` chooses and how its parts travel. The checks inside need minutes."""

import os
import random
import struct
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

from benchmark.bundle import build, contents, flash_attention, stages
from support.served import eventually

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


def test_only_the_kernels_that_are_launched_travel_and_the_library_keeps_its_layout():
    def fat_binary(*images):
        body = b"".join(struct.pack("<4xIQ", 16, len(image)) + image for image in images)
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    used = fat_binary(b"flash_fwd_hdim128_bf16_paged_split_sm90_cu", b"for another GPU")
    unused = b"flash_fwd_hdim128_bf16_paged_softcap_sm90_cu", b"for another GPU"
    library = bytearray(b"code" + fat_binary(*unused) + used + b"data")
    flash_attention.blank_unused(library)
    assert library == b"code" + fat_binary(*(bytes(len(x)) for x in unused)) + used + b"data"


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
    code = f"""print('{{"case": 7}}', flush=True); {ending}"""
    stage = stages.Stage([sys.executable, "-S", "-c", code], tmp_path)
    eventually(lambda: "rows" in stage.result() and (stage.is_over or status == "timed out"))
    stage.cut()
    stage.end(time.monotonic() + 60)
    assert stage.result() | {"seconds": 0} == {
        "status": status,
        "seconds": 0,
        "rows": [{"case": 7}],
    }


def test_timed_stages_start_together_and_measure_in_turn(tmp_path):
    def stage(name, code):
        (tmp_path / name).mkdir()
        return stages.Stage([sys.executable, "-S", "-u", "-c", code], tmp_path / name)

    def gate(name):
        return f"import os\nwhile not os.path.exists({str(tmp_path / name)!r} + '/go'): pass"

    timed = f"print({stages.READY!r}); open(0).read(); print('timing')\n"
    every = {n: stage(n, timed * (n != "test") + gate(n)) for n in ("test", "first", "second")}
    for name, waiting in (("test", ["first", "second"]), ("first", ["second"]), ("second", [])):
        eventually(lambda waiting=waiting: all(every[other].is_held for other in waiting))
        stages.advance(every)
        stages.advance(every)
        assert [other for other in every if every[other].is_held] == waiting
        (tmp_path / name / "go").touch()
        eventually(lambda name=name: every[name].is_over)
