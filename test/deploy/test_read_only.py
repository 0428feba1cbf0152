"""The chart's containers under bubblewrap: as their user, and with only their volumes to write."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models

from .manifests import prepare, render
from .test_real_pair import JOBS, cpu_example
from .tools import ROOT, call, daemon

pytestmark = pytest.mark.slow


def confinement(pod, volumes):
    """Bubblewrap's arguments. This machine's files stand in for the image."""
    (container,) = pod["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    user, group = (pod["securityContext"][key] for key in ("runAsUser", "runAsGroup"))
    (passwd := volumes / "passwd").write_text(f"sglang:x:{user}:{group}::/home/sglang:/bin/sh\n")
    words = ["--unshare-user", "--uid", user, "--gid", group, "--unshare-pid", "--die-with-parent"]
    system = [*Path("/").glob("lib*"), "/bin", "/usr", "/sys", *Path("/etc").iterdir()]
    words += [word for path in system for word in ("--ro-bind-try", path, path)]
    words += ["--ro-bind", passwd, "/etc/passwd", "--proc", "/proc", "--dev", "/dev"]
    for mount in container["volumeMounts"]:
        kind = "--ro-bind" if mount.get("readOnly") else "--bind"
        words += [kind, f"{volumes}{mount['mountPath']}", mount["mountPath"]]
    installed = sys.base_prefix, sys.prefix, ROOT
    words += [word for path in installed for word in ("--ro-bind", path, path)]
    return [*words, "--remount-ro", "/", "--chdir", "/"]


def test_a_pair_drafts_and_keeps_what_it_has_compiled_in_its_cache(tmp_path):
    manifests, ports = render(cpu_example()), {job: free_port() for job in JOBS.values()}
    key, servers = manifests.secret("r-keys")["api-key"], []
    with contextlib.ExitStack() as stack:
        for job, port in ports.items():
            volumes = tmp_path / job
            container = prepare(manifests, job, volumes)
            (volumes / "cache/model").mkdir()
            tiny_models.qwen3(volumes / "cache/model")
            moves = {str(volumes): "", "=30000": f"={port}"}
            moves |= dict.fromkeys(("0.0.0.0", "r-small-link.ml.svc"), HOST)
            text = json.dumps([container.argv, container.env])
            for old, new in moves.items():
                text = text.replace(old, new)
            argv, env = json.loads(text)
            env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
            words = confinement(manifests.pod(job)["spec"], volumes)
            servers.append(
                stack.enter_context(daemon("bwrap", *words, *argv, folder=volumes, env=env))
            )

        def accept_length():
            params = {"max_new_tokens": 64, "temperature": 0, "ignore_eos": True}
            body = {"text": "A story:", "sampling_params": params}
            with contextlib.suppress(OSError):
                _, text = call(f"http://{HOST}:{ports['r-chat']}/generate", body, key)
                return json.loads(text).get("meta_info", {}).get("spec_accept_length")

        for server in servers:
            server.until(lambda: "ready to roll" in server.log.read_text(), 900)  # noqa: B023
        servers[0].until(lambda: (accept_length() or 0) > 1)
    for job, server in zip(ports, servers, strict=True):
        assert list((tmp_path / job / "cache/sglang-spec").glob("compiled-*/*/*.nbc"))
        assert list((tmp_path / job / "cache/sglang-spec").glob("cost-*.json"))
        assert "Read-only file system" not in server.log.read_text()
        assert "Traceback" not in server.log.read_text()
