"""The chart's containers under bubblewrap: as their user, and with only their volumes to write."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from training import logs

from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models

from .manifests import learning, prepare, render
from .test_real_pair import JOBS, cpu_example
from .tools import ROOT, call, daemon

pytestmark = pytest.mark.slow


def confinement(pod, volumes, **etc):
    """Bubblewrap's arguments. This machine's files stand in for the image, but for `etc`."""
    (container,) = pod["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    user, group = (pod["securityContext"][key] for key in ("runAsUser", "runAsGroup"))
    (passwd := volumes / "passwd").write_text(f"sglang:x:{user}:{group}::/home/sglang:/bin/sh\n")
    words = ["--unshare-user", "--uid", user, "--gid", group, "--unshare-pid", "--die-with-parent"]
    system = [*Path("/").glob("lib*"), "/bin", "/usr", "/sys", *Path("/etc").iterdir()]
    system = [path for path in system if str(path).removeprefix("/etc/") not in etc]
    words += [word for name, file in etc.items() for word in ("--ro-bind", file, f"/etc/{name}")]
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


def test_a_training_switches_every_replica_and_a_restarted_one_keeps_the_adapter(tmp_path):
    """Each replica has an address on loopback. The first one also answers in the target's place."""
    port, first, second = free_port(), "127.0.0.1", "127.0.0.2"
    values = learning(args=["--epochs=4", "--learning-rate=0.02", "--max-new-tokens=4"])
    values["targets"][0]["model"] = values["drafters"][0]["model"] = "/cache/model"
    values["drafters"][0]["args"] = ["--max-total-tokens=4096", "--max-running-requests=8"]
    values["drafters"][0]["adapters"]["rank"] = 2
    manifests = render(values | {"ports": {"http": port, "link": free_port()}})
    services = "r-small-link.ml.svc r-small-pods.ml.svc"
    etc = {
        "hosts": f"{first} localhost r-chat.ml.svc {services}\n{second} {services}\n",
        "host.conf": "multi on\n",
        "nsswitch.conf": "passwd: files\nhosts: files\n",
    }
    for name, text in etc.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "cache/model").mkdir(parents=True)
    tiny_models.qwen3(tmp_path / "cache/model")

    def pod(name, address=""):
        container = prepare(manifests, name, tmp_path)
        text = json.dumps([container.argv, container.env]).replace(str(tmp_path), "")
        argv, env = json.loads(text.replace("0.0.0.0", address))
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
        words = confinement(manifests.pod(name)["spec"], tmp_path, **{n: tmp_path / n for n in etc})
        (folder := tmp_path / "output" / (address or name)).mkdir(parents=True, exist_ok=True)
        return daemon("bwrap", *words, *argv, folder=folder, env=env)

    def in_use(address):
        _, text = call(f"http://{address}:{port}/spectre", key=keys["api-key"])
        status = json.loads(text)
        target, name = status["settings"]["draft_adapter"].split("=")
        assert "draft-" not in call(f"http://{address}:{port}/v1/models", key=keys["api-key"])[1]
        return target, Path(status["draft_adapters"][name]).name

    def learn(answer):
        shutil.rmtree(folder := tmp_path / "training-logs", ignore_errors=True)
        folder.mkdir()
        unanswered = {"prompt": "This one was logged without its answer."}
        (folder / "a.log").write_text("\n".join(map(json.dumps, [*logs.of(answer), unanswered])))
        with pod("r-small-learns-chat") as job:
            assert job.process.wait(600) == 0, job.log.read_text()
        (note,) = tmp_path.glob("adapters/learnt/*/*/current")
        return "chat", note.read_text().strip()

    def wait_for(*servers):
        for server in servers:
            server.until(lambda: "ready to roll" in server.log.read_text(), 900)  # noqa: B023

    keys = manifests.secret("r-keys")
    with pod("r-small", first) as staying:
        with pod("r-small", second) as leaving:
            wait_for(staying, leaving)
            colours = learn(logs.COLOURS)
            assert in_use(first) == in_use(second) == colours
        with pod("r-small", second) as restarted:
            wait_for(restarted)
            assert in_use(second) == colours
            animals = learn(logs.ANIMALS)
            assert in_use(first) == in_use(second) == animals != colours
    kept = [file.read_bytes() for file in tmp_path.glob("adapters/**/*") if file.is_file()]
    assert not [data for data in kept if b"Say list" in data]
