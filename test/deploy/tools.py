"""Runs the real programs that deploy/fetch-tools brings."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"


def find(program):
    path = shutil.which(program, path=ROOT / ".tools/bin") or shutil.which(program)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{program} is missing: run deploy/fetch-tools")
    return path


def run(program, *args, stdin=None, env=None, cwd=None, fails=False):
    """Its output, or its complaint if it is meant to fail."""
    # Never the developer's own cluster.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBERNETES_"))}
    done = subprocess.run(
        [find(program), *map(str, args)],
        input=stdin,
        env={**own, "KUBECONFIG": os.devnull, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert bool(done.returncode) == fails, done.stderr + done.stdout[-3000:]
    return done.stderr if fails else done.stdout


def call(url, body=None, key=None, headers=None):
    """(status, text)"""
    headers = {"Content-Type": "application/json", **(headers or {})}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Daemon:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def until(self, condition, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            alive = self.process.poll() is None
            assert alive, self.log.read_text(errors="replace")[-3000:]
            assert time.monotonic() < deadline, self.log.read_text(errors="replace")[-3000:]
            time.sleep(0.2)
        return result


@contextlib.contextmanager
def daemon(program, *args, folder, env=None):
    command, log = [find(program), *map(str, args)], folder / f"{Path(program).name}.log"
    with (
        log.open("wb") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=env) as process,
    ):
        try:
            yield Daemon(process, log)
        finally:
            process.kill()
