"""Every SGLang name that we hook, override or import is as we expect."""

import json
import subprocess
import sys
import zipfile

import pytest

from sglang_spec.srt.releases import version
from support import audit

SAMPLER = "sglang.srt.layers.sampler"


def test_the_pinned_release_has_every_name(capsys):
    assert audit.main([]) == 0, capsys.readouterr().out


def test_hooks_overrides_and_imports_are_all_found():
    uses = audit.names_in_use(audit.installed(), version.release())
    assert uses["sglang.srt.runtime_context.publish"] == "hooked"
    assert uses[f"{SAMPLER}.Sampler._sample_from_probs"] == "overridden"
    assert uses[f"{SAMPLER}.Sampler"] == "imported"


def test_a_wheel_in_which_names_have_changed_fails(tmp_path, capsys):
    files = {
        "sglang/srt/layers/sampler.py": "from .moved import *",
        "sglang/srt/layers/moved.py": (
            "class Base:\n    def _sample_from_probs(self, logits): ...\nclass Sampler(Base): ..."
        ),
        "sglang/srt/utils/common.py": "def get_free_cpu_memory(node): ...",
        "sglang/srt/utils/device.py": "def get_free_cpu_memory(node): ...",  # where 1.0.1 has it
    }
    with zipfile.ZipFile(wheel := tmp_path / "sglang-9.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    assert audit.main([str(wheel)]) == 1
    report = capsys.readouterr().out
    assert "sglang.srt.runtime_context.publish (hooked) is missing" in report
    assert f"{SAMPLER}.Sampler._sample_from_probs (overridden) takes (self, logits), not" in report
    assert f"{SAMPLER}.Sampler (" not in report
    assert "hooks:free_memory cannot take the arguments of" in report


def test_a_file_that_is_no_wheel_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        audit.main([str(tmp_path / "missing.whl")])
    assert "is not a wheel" in capsys.readouterr().err


def test_every_patch_takes_hold():
    command = [sys.executable, "-m", "sglang_spec.srt.loading.selfcheck"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    assert (report["supported"], report["failed_patches"]) == (True, [])
