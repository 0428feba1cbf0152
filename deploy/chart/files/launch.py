"""Starts a drafter with the adapters that it has learnt. Takes a plan in JSON, then SGLang's flags.

An init container would not do, because it does not run again when only the server restarts.
"""

import json
import os
import sys
from pathlib import Path

plan, flags = json.loads(sys.argv[1]), sys.argv[2:]
folders = plan["given"]  # by target, where "" stands for all
for target, runs in plan["learnt"].items():
    note = Path(runs, "current")
    if note.exists() and (name := note.read_text().strip()) and Path(runs, name).is_dir():
        folders[target] = Path(runs, name)

if folders:
    names = {target: f"draft-for-{target}" if target else "draft-all" for target in folders}
    paths = [f"{names[target]}={folder}" for target, folder in folders.items()]
    choice = ",".join(f"{target}={name}".lstrip("=") for target, name in names.items())
    flags += ["--lora-paths", *paths, f"--spectre-draft-adapter={choice}"]
os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *flags])
