"""The compose file and the Dockerfiles, as far as they can be checked with no Docker engine."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from sglang_spec.srt.releases.version import SUPPORTED

from .links import introduce
from .manifests import Container
from .tools import CHART, DEPLOY, ROOT, run

COMPOSE = DEPLOY / "compose"


def services(*files, **env):
    flags = [f"--file={COMPOSE / name}" for name in ("compose.yaml", *files)]
    return json.loads(run("docker-compose", *flags, "config", "--format=json", env=env))["services"]


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def test_the_pair_of_the_compose_file_can_connect(tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef" * 4)
    pair = services(TARGET_MODEL="a b; $c")
    target, drafter = (
        Container([w.replace("/run/secrets", str(tmp_path)) for w in pair[name]["command"]], {})
        for name in ("target", "drafter")
    )
    assert "--model-path=a b; $$c" in target.argv  # `config` prints a literal $ twice
    assert [address.host for address in target.options().drafters] == ["drafter"]
    assert introduce(target, drafter).startswith("token-")


def test_ports_are_published_on_loopback_only():
    assert {p["host_ip"] for s in services().values() for p in s["ports"]} == {"127.0.0.1"}


def test_the_gpu_file_gives_each_server_its_own_gpu_and_no_cpu_quota():
    pair = [services("gpu.yaml")[name] for name in ("target", "drafter")]
    devices = [s["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for s in pair]
    assert devices == [["0"], ["1"]]
    assert {s["build"]["dockerfile"] for s in pair} == {"deploy/docker/gpu.Dockerfile"}
    assert not any("cpus" in server for server in pair)


def test_prometheus_accepts_the_files_that_it_is_given(tmp_path):
    for inside, source in mounts(services()["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(inside).name)
    alerts = (CHART / "files/alerts.yaml").read_text().count("- alert:")
    checked = run("promtool", "check", "config", tmp_path / "prometheus.yml")
    assert f"{alerts} rules found" in checked


def test_grafana_is_pointed_at_the_dashboards():
    grafana = services()["grafana"]
    files = mounts(grafana)
    assert all(source.exists() for source in files.values())
    provider = files["/etc/grafana/provisioning/dashboards/sglang-spec.yaml"]
    folder = yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (files[folder] / home.relative_to(folder)).is_file()


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_an_image_has_the_pinned_sglang_and_copies_what_the_context_holds(kind):
    text = (DEPLOY / f"docker/{kind}.Dockerfile").read_text()
    assert re.findall(r"sglang(?:==|:v)(\S+)", text) == [SUPPORTED[0]]
    copied = {name for line in re.findall(r"(?m)^COPY (.*) \S+$", text) for name in line.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
