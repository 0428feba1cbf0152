"""A plugin that has a target verify bushy trees on any device, whatever their rows cost there."""

import os
from pathlib import Path

from sglang_spec.policy.target.budget import Budget

DISCOUNT = 0.01


def environment(folder):
    """That of a server which loads the plugin."""
    (package := folder / "cheap_rows-0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cheap-rows\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nrows = {__name__}:load\n")
    paths = [str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def load():
    original = Budget.__init__

    def discounted(self, cost, contexts, rate, size):
        original(self, cost, contexts, DISCOUNT * rate, size)

    Budget.__init__ = discounted
