"""SGLang's other releases, each in a folder that goes before the installed one on the path.

Their wheels are taken without their dependencies, most of which are a GPU's. So they run on the
installed release's torch, transformers and xgrammar.
"""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
# What each imports on a CPU, and the other does not install.
_OWN_PACKAGES = {"0.5.23": ["orjson"], "1.0.1": ["blake3", "meteorjson"]}


def _not_fetched(path):
    return [entry for entry in path if entry and Path(entry).parent != TOOLS]


_installed = next(iter(metadata.distributions(name="sglang", path=_not_fetched(sys.path))))
INSTALLED = _installed.version.partition("+")[0]


def fetch(release):
    folder = TOOLS / f"sglang-{release}"
    if not folder.exists():
        TOOLS.mkdir(exist_ok=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            partial, packages = (
                Path(scratch, "all"),
                [f"sglang=={release}", *_OWN_PACKAGES[release]],
            )
            subprocess.run([*pip, "--target", partial, *packages], check=True)
            partial.rename(folder)
    return str(folder)


def environment(release):
    """What makes a new process import that release."""
    first = [] if release == INSTALLED else [fetch(release)]
    others = _not_fetched(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {"PYTHONPATH": os.pathsep.join(first + others)}


def use(release):
    """For this process, which has not imported SGLang yet, and all that it starts."""
    assert "sglang" not in sys.modules
    if release != INSTALLED:
        os.environ.update(environment(release))
        sys.path.insert(0, fetch(release))
