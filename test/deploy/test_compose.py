"""The compose file and the Dockerfiles, as far as they can be checked with no Docker engine."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from sglang_spec.srt.releases.version import SUPPORTED

from .links import introduce, private_keys
from .manifests import Container
from .tools import CHART, DEPLOY, ROOT, run

COMPOSE = DEPLOY / "compose"


def services(*files, **env):
    flags = [f"--file={COMPOSE / name}" for name in ("compose.yaml", *files)]
    return json.loads(run("docker-compose", *flags, "config", "--format=json", env=env))["services"]


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def volumes(service):
    return {v["target"]: v for v in service["volumes"] if v["type"] == "volume"}


def container(service, root, store):
    """Its command, for a container at `root` that has only its own volumes out of `store`."""
    for path, volume in volumes(service).items():
        (store / volume["source"]).mkdir(parents=True, exist_ok=True)
        inside = root / path.lstrip("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        inside.symlink_to(store / volume["source"])
    return Container([word.replace("/link", f"{root}/link") for word in service["command"]], {})


def test_the_compose_file_makes_credentials_with_which_its_pair_connects(tmp_path):
    every, store = services(TARGET_MODEL="a b; $c"), tmp_path / "volumes"
    maker, target, drafter = (
        container(every[name], tmp_path / name, store)
        for name in ("credentials", "target", "drafter")
    )
    for name in ("target", "drafter"):
        waits = {other: d["condition"] for other, d in every[name]["depends_on"].items()}
        assert waits == {"credentials": "service_completed_successfully"}
    run(*maker.argv)
    assert "--model-path=a b; $$c" in target.argv  # `config` prints a literal $ twice
    assert list(map(str, target.options().drafters)) == ["grpc://drafter:30009"]
    assert introduce(target, drafter).startswith("token-")

    (key,) = private_keys(store)
    holders = {n for n, s in every.items() for v in s["volumes"] if v["source"] == key.parent.name}
    assert holders == {"credentials", "drafter"}

    made = {file: file.read_bytes() for file in store.glob("*/*")}
    run(*maker.argv)
    assert {file: file.read_bytes() for file in store.glob("*/*")} == made


def test_ports_are_published_on_loopback_only():
    published = [port for service in services().values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}


def test_the_gpu_file_gives_each_server_its_own_gpu_and_no_cpu_quota():
    every = services("gpu.yaml")
    pair = [every[name] for name in ("target", "drafter")]
    devices = [s["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for s in pair]
    assert devices == [["0"], ["1"]]
    built = {s["build"]["dockerfile"] for s in (*pair, every["credentials"])}
    assert built == {"deploy/docker/gpu.Dockerfile"}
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


def test_each_image_gives_its_user_the_folders_that_volumes_are_mounted_on():
    mounted = {path for service in services().values() for path in volumes(service)}
    for kind in ("cpu", "gpu"):
        text = (DEPLOY / f"docker/{kind}.Dockerfile").read_text()
        assert set(re.search(r"install -d -o sglang -g sglang (.*)", text)[1].split()) == mounted


def test_the_checks_that_end_the_gpu_images_build_pass():
    text = (DEPLOY / "docker/gpu.Dockerfile").read_text()
    checks = re.findall(r'python3 -c "(.*)"', text)
    assert checks
    run(sys.executable, "-c", "\n".join(checks))
