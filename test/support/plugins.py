"""Has a server load one of the tests' own SGLang plugins."""

import os
from pathlib import Path


def environment(folder, *modules):
    """That of a server which calls `load` of these modules, in each of its processes."""
    entries = {module.rpartition(".")[2]: module for module in modules}
    name = "_".join(["tests", *entries])
    (package := folder / name / f"{name}-0.dist-info").mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    lines = "".join(f"{entry} = {module}:load\n" for entry, module in entries.items())
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{lines}")
    paths = [str(package.parent), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
