"""The chart and the overlay against a real API server."""

import shutil

import pytest
import yaml

from .cluster import running
from .links import introduce
from .manifests import DRAFTER, EXAMPLES, PAIR, TARGET, Manifests, prepare, selects
from .tools import CHART, DEPLOY, run


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def release(cluster, verb, namespace, values):
    cluster.helm(verb, "r", CHART, "-n", namespace, "--values=-", stdin=yaml.safe_dump(values))
    return cluster.contents(namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_installs_upgrades_and_uninstalls(cluster, example):
    namespace, values = cluster.add_namespace(example.stem), yaml.safe_load(example.read_text())
    before = release(cluster, "install", namespace, values)

    # No controller makes the pods, so offer them to the admission checks ourselves.
    hooks = yaml.safe_load_all(cluster.helm("get", "hooks", "r", "-n", namespace))
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": n}, "spec": before.pod(n)["spec"]}
        for n in before.all("Deployment")
    ]
    created = cluster.create(*pods, *Manifests(hooks).objects, namespace=namespace)
    assert created.count("created") == len(values["targets"] + values.get("drafters", [])) + 1

    values["targets"][0]["replicas"] = 5
    after = release(cluster, "upgrade", namespace, values)
    assert after.all("Deployment")["r-chat"]["spec"]["replicas"] == 5
    assert all(after.pod(name) == before.pod(name) for name in before.all("Deployment"))
    assert all(after.secret(name) == before.secret(name) for name in before.all("Secret"))

    cluster.helm("uninstall", "r", "-n", namespace)
    left = [item["metadata"]["name"] for item in cluster.contents(namespace).objects]
    assert left == (["r-cache"] if "modelCache" in values else [])


def test_the_namespace_refuses_a_pod_that_may_be_root(cluster):
    namespace = cluster.add_namespace("root")
    values = {**PAIR, "defaults": {"podSecurityContext": {"runAsNonRoot": False}}}
    spec = release(cluster, "install", namespace, values).pod("r-chat")["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}
    assert "runAsNonRoot" in cluster.create(pod, namespace=namespace, fails=True)


def test_servers_that_an_upgrade_adds_work_with_those_that_still_run(cluster, tmp_path):
    namespace, link = cluster.add_namespace("growing"), {"link": {"transport": "grpc"}}
    old = release(cluster, "install", namespace, PAIR | link)
    more = {
        "targets": [TARGET, {"name": "code", "model": "m"}],
        "drafters": [DRAFTER, {"name": "added", "model": "m"}],
    }
    new = release(cluster, "upgrade", namespace, more | link)
    assert new.secret("r-tokens")["chat.token"] == old.secret("r-tokens")["chat.token"]
    assert new.secret("r-authority") == old.secret("r-authority")
    assert new.secret("r-small-tls") == old.secret("r-small-tls")
    assert new.pod("r-small") == old.pod("r-small")
    pair = (prepare(new, name, tmp_path / name) for name in ("r-code", "r-added"))
    assert introduce(*pair) == "code"


@pytest.mark.parametrize("recorded", [True, False])
def test_an_upgrade_keeps_a_release_on_zmq_until_it_is_told_otherwise(cluster, recorded, tmp_path):
    namespace = cluster.add_namespace(f"zmq-{recorded}".lower())
    old = release(cluster, "install", namespace, PAIR | {"link": {"transport": "zmq"}})
    if not recorded:  # as chart 0.1.0 leaves a release
        cluster.kubectl("delete", "configmap", "r-link", "-n", namespace)
    new = release(cluster, "upgrade", namespace, PAIR)
    assert all(new.pod(name) == old.pod(name) for name in ("r-chat", "r-small"))
    assert "link.transport=grpc" in cluster.helm("get", "notes", "r", "-n", namespace)
    moved = release(cluster, "upgrade", namespace, PAIR | {"link": {"transport": "grpc"}})
    target, drafter = (prepare(moved, name, tmp_path / name) for name in ("r-chat", "r-small"))
    assert (target.options().drafters[0].scheme, introduce(target, drafter)) == ("grpc", "chat")
    assert "zmq://" not in cluster.helm("get", "notes", "r", "-n", namespace)


def test_deleted_credentials_are_made_anew(cluster, tmp_path):
    namespace, values = cluster.add_namespace("rotating"), PAIR
    old = release(cluster, "install", namespace, values)
    cluster.kubectl("delete", "secret", "r-tokens", "r-authority", "r-keys", "-n", namespace)
    new = release(cluster, "upgrade", namespace, values)
    assert all(new.secret(name) != old.secret(name) for name in old.all("Secret"))
    pair = (prepare(new, name, tmp_path / name) for name in ("r-chat", "r-small"))
    assert introduce(*pair) == "chat"


def owners_deployment(name, labels, container, **pod):
    container = {"name": "server", "image": "lmsysorg/sglang:v0.5.23", **container}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], **pod}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


LAUNCH = ["python3", "-m", "sglang.launch_server"]
OWNERS = {
    "bare": ({"command": [*LAUNCH, "--model-path", "m"], "args": [], "volumeMounts": []}, {}),
    "furnished": (
        {
            "command": LAUNCH,
            "args": ["--model-path", "m"],
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        },
        {"volumes": [{"name": "shm", "emptyDir": {}}]},
    ),
}


@pytest.mark.parametrize("shape", OWNERS)
def test_the_overlay_makes_a_drafter_of_another_teams_server_and_comes_off(
    cluster, shape, tmp_path
):
    theirs, ours = cluster.add_namespace(shape), cluster.add_namespace(f"{shape}-ml")
    container, pod = OWNERS[shape]
    servers = [
        owners_deployment("small", {"sglang-spec/drafts": "true"}, container, **pod),
        owners_deployment("bystander", {}, container, **pod),
    ]
    base = shutil.copytree(DEPLOY / "overlay", tmp_path / "base")
    (base / "servers.yaml").write_text(yaml.safe_dump_all(servers))

    def apply(**more):
        kustomization = {"namespace": theirs, "resources": ["servers.yaml"], **more}
        (base / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
        cluster.kubectl("apply", "-f", "-", stdin=run("kubectl", "kustomize", base))
        return cluster.contents(theirs)

    before = apply()
    url = f"zmq://sglang-spec-drafters.{theirs}.svc:30009"
    values = {"targets": [TARGET], "externalDrafters": [{"name": "theirs", "url": url}]}
    targets = release(cluster, "install", ours, values)
    token = f"--from-literal=tokens={targets.secret('r-tokens')['chat.token']}"
    cluster.kubectl("create", "secret", "generic", "sglang-spec-tokens", token, "-n", theirs)
    during = apply(
        components=["drafter", "admit-targets"],
        images=[{"name": "lmsysorg/sglang", "newName": "sglang-spec", "newTag": "0.1.0"}],
    )

    drafter = prepare(during, "small", tmp_path / "drafter")
    assert drafter.argv[:5] == [*LAUNCH, "--model-path", "m"]
    assert introduce(prepare(targets, "r-chat", tmp_path / "target"), drafter) == "chat"
    selector = during.all("Service")["sglang-spec-drafters"]["spec"]["selector"]
    assert [n for n in during.all("Deployment") if selects(selector, during.pod(n))] == ["small"]
    (policy,) = (policy["spec"] for policy in during.all("NetworkPolicy").values())
    assert selects(policy["podSelector"]["matchLabels"], during.pod("small"))
    peer = policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert selects(peer, targets.pod("r-chat"))

    after = apply()
    assert all(after.pod(name) == before.pod(name) for name in ("small", "bystander"))
