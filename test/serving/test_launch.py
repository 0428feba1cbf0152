"""A speculative launch that cannot work stops at once, and says why."""

import subprocess
import sys

import pytest

from support.served import SMALL, role

LAUNCH = "import runpy; runpy.run_module('sglang.launch_server', run_name='__main__')"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            "from sglang_spec.srt.releases import version; version.SUPPORTED = ['0.0.1']",
            "needs sglang==0.0.1",
        ),
        (
            "from sglang.srt.managers.tokenizer_manager import TokenizerManager as T;"
            "del T._calculate_spec_decoding_metrics",
            "could not hook sglang.srt.managers.tokenizer_manager",
        ),
    ],
    ids=("version", "hook"),
)
def test_the_cause_is_named(damage, cause):
    command = [sys.executable, "-c", f"{damage}; {LAUNCH}", "--model-path", SMALL]
    command += role("target", "zmq://127.0.0.1:1")
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]
