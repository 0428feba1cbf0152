"""The chart and the overlay against a real API server."""

import contextlib
import http.server
import itertools
import json
import re
import shutil
import threading

import pytest
import yaml

from sglang_spec.cli.servers import free_port
from support.served import eventually

from . import router
from .cluster import running
from .links import introduce, private_keys
from .manifests import (
    DRAFTER,
    EXAMPLES,
    PAIR,
    TARGET,
    Manifests,
    prepare,
    render,
    selects,
    values_of,
)
from .tools import CHART, DEPLOY, ROOT, call, run


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def release(cluster, verb, namespace, values):
    text = yaml.safe_dump(values)
    cluster.helm(verb, "r", CHART, "-n", namespace, "--values=-", stdin=text)
    return cluster.contents(namespace)


def bare_pod(name, template):
    """No controller makes the pods, so we offer them to the admission checks ourselves."""
    metadata = {"name": name, "labels": template["metadata"]["labels"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_installs_upgrades_and_uninstalls(cluster, example):
    namespace, values = cluster.add_namespace(example.stem), values_of(example)
    before = release(cluster, "install", namespace, values)

    hooks = yaml.safe_load_all(cluster.helm("get", "hooks", "r", "-n", namespace))
    pods = [bare_pod(*item) for item in before.pods().items()]
    created = cluster.create(*pods, *Manifests(hooks).objects, namespace=namespace)
    assert created.count("created") == len(pods) + 1 > len(values["targets"])

    values["targets"][0]["service"] = {"annotations": {"team": "chat"}}
    after = release(cluster, "upgrade", namespace, values)
    assert after.all("Service")["r-chat"]["metadata"]["annotations"]["team"] == "chat"
    assert after.pods() == before.pods()
    assert all(after.secret(name) == before.secret(name) for name in before.all("Secret"))

    cluster.helm("uninstall", "r", "-n", namespace)
    left = [item["metadata"]["name"] for item in cluster.contents(namespace).objects]
    assert left == (["r-cache"] if "modelCache" in values else [])


def test_the_namespace_refuses_a_pod_that_may_be_root(cluster):
    namespace = cluster.add_namespace("root")
    values = {**PAIR, "defaults": {"podSecurityContext": {"runAsNonRoot": False}}}
    pod = bare_pod("p", render(values).pod("r-chat"))
    assert "runAsNonRoot" in cluster.create(pod, namespace=namespace, fails=True)


def test_upgrades_keep_credentials_for_added_servers_and_make_deleted_ones_anew(cluster, tmp_path):
    namespace = cluster.add_namespace("growing")
    old = release(cluster, "install", namespace, PAIR)
    more = {
        "targets": [TARGET, {"name": "code", "model": "m"}],
        "drafters": [DRAFTER, {"name": "added", "model": "m"}],
    }
    new = release(cluster, "upgrade", namespace, more)
    assert new.secret("r-tokens")["chat.token"] == old.secret("r-tokens")["chat.token"]
    assert new.secret("r-authority") == old.secret("r-authority")
    assert new.secret("r-small-tls") == old.secret("r-small-tls")
    assert new.pod("r-small") == old.pod("r-small")
    assert introduce(*(prepare(new, n, tmp_path / n) for n in ("r-code", "r-added"))) == "code"

    cluster.kubectl("delete", "secret", "r-tokens", "r-authority", "r-keys", "-n", namespace)
    new = release(cluster, "upgrade", namespace, PAIR)
    assert all(new.secret(name) != old.secret(name) for name in old.all("Secret"))
    assert introduce(*(prepare(new, n, tmp_path / n) for n in ("r-chat", "r-small"))) == "chat"


def test_an_upgrade_from_zmq_to_the_default_keeps_the_secrets(cluster, tmp_path):
    namespace = cluster.add_namespace("moving")
    old = release(cluster, "install", namespace, PAIR | {"link": {"transport": "zmq"}})
    assert "link.transport=grpc" in cluster.helm("get", "notes", "r", "-n", namespace)
    new = release(cluster, "upgrade", namespace, PAIR)
    assert all(new.secret(name) == old.secret(name) for name in ("r-tokens", "r-keys"))
    target, drafter = (prepare(new, name, tmp_path / name) for name in ("r-chat", "r-small"))
    assert (target.options().drafters[0].scheme, introduce(target, drafter)) == ("grpc", "chat")
    assert "zmq://" not in cluster.helm("get", "notes", "r", "-n", namespace)


@contextlib.contextmanager
def echo_server(model, address):
    """Answers as a server of this model would to a router, and a POST with what it was sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self, **echo):
            info = {"model_path": model, "served_model_name": model, "is_generation": True}
            models = {"object": "list", "data": [{"id": model, "owned_by": "sglang"}]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(echo or info | models).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ours = {n.lower(): v for n, v in self.headers.items() if "spectre" in n.lower()}
            self.do_GET(host=address[0], body=body, headers=ours)

    with http.server.ThreadingHTTPServer(address, Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield
        finally:
            server.shutdown()


def test_the_router_finds_each_targets_first_node_and_passes_our_fields_on(cluster, tmp_path):
    namespace, port = cluster.add_namespace("routed"), free_port()
    targets = [TARGET | {"nodes": 2}, {"name": "code", "model": "other/model"}]
    values = PAIR | {"targets": targets, "router": {"enabled": True}, "ports": {"http": port}}
    manifests = release(cluster, "install", namespace, values)
    keys = manifests.secret("r-keys")
    models = {"r-chat": TARGET["model"], "r-chat-worker": TARGET["model"], "r-code": "other/model"}
    models["r-small"] = DRAFTER["model"]
    hosts = {name: f"127.0.0.{number}" for number, name in enumerate(models, start=2)}
    pods = [bare_pod(name, manifests.pod(name)) for name in models]
    cluster.create(*pods, namespace=namespace)
    for pod, host in zip(pods, hosts.values(), strict=True):
        ready = [{"type": "Ready", "status": "True"}]
        pod["status"] = {"phase": "Running", "podIP": host, "conditions": ready}
    as_kubelet = ("apply", "--server-side", "--force-conflicts", "--subresource=status")
    cluster.kubectl(*as_kubelet, "-n", namespace, "-f", "-", stdin=yaml.safe_dump_all(pods))

    with contextlib.ExitStack() as stack:
        for name, model in models.items():
            stack.enter_context(echo_server(model, (hosts[name], port)))
        account = manifests.pod("r-router")["spec"]["serviceAccountName"]
        config = cluster.kubeconfig_of(account, namespace, tmp_path / "kubeconfig")
        url = stack.enter_context(router.running(manifests, tmp_path, kubeconfig=config))

        def workers():
            listed = json.loads(call(f"{url}/workers", key=keys["router-key"])[1])["workers"]
            return {worker["url"] for worker in listed if worker["is_healthy"]}

        eventually(lambda: len(workers()) >= 2)
        ours = {"custom_params": {"spectre": False}, "cache_salt": "salt"}
        ours["prediction"] = {"type": "content", "content": "text"}
        proxys = {"X-Spectre": "false", "X-Spectre-Salt": "tenant"}
        word, salt = "x-request-id-spectre", "x-request-id-spectre-salt"
        routes = {
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
            "/v1/completions": {"prompt": "Hello"},
            "/generate": {"text": "Hello"},
        }
        for (route, body), name in itertools.product(routes.items(), ("r-chat", "r-code")):
            sent = body | ours | {"model": models[name]}
            echo = json.loads(call(url + route, sent, keys["api-key"], proxys)[1])
            assert echo["headers"] == {word: "false", salt: "tenant"}
            assert (echo["host"], ours.items() <= echo["body"].items()) == (hosts[name], True)
        for headers, expected in (
            ({}, {}),
            ({word: "local", salt: "a"}, {word: "local", salt: "a"}),
            (proxys | {word: "true", salt: "a"}, {word: "false, true", salt: "tenant, a"}),
        ):
            long = sent | {"text": "Hello" * 10**6}
            echo = json.loads(call(url + route, long, keys["api-key"], headers)[1])
            assert echo["headers"] == expected
        assert workers() == {f"http://{hosts[name]}:{port}" for name in ("r-chat", "r-code")}
        drafters = {"url": f"http://{hosts['r-small']}:{port}"}
        assert call(f"{url}/workers", drafters, keys["api-key"])[0] == 401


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


def follow_the_overlays_steps(cluster, theirs, ours, folder):
    """Runs the commands of the page in these two namespaces."""
    page = (ROOT / "docs/kubernetes.md").read_text().partition("## Drafting with another")[2]
    example = (CHART / "examples/attach.yaml").read_text()
    assert yaml.safe_load(example)["externalDrafters"][0]["url"] in page
    script = "\n".join(re.findall(r"(?m)^ {7}(.*)", page))
    (folder / "deploy").symlink_to(DEPLOY)
    (folder / "my-values.yaml").write_text(example.replace("search", theirs))
    cluster.shell(script.replace("search", theirs).replace("-n ml", f"-n {ours}"), folder)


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
    follow_the_overlays_steps(cluster, theirs, ours, tmp_path)
    targets = cluster.contents(ours)
    during = apply(
        components=["drafter", "admit-targets"],
        images=[{"name": "lmsysorg/sglang", "newName": "sglang-spec", "newTag": "mine"}],
    )

    drafter = prepare(during, "small", tmp_path / "drafter")
    assert drafter.argv[:5] == [*LAUNCH, "--model-path", "m"]
    target = prepare(targets, "llm-chat", tmp_path / "target")
    (address,) = target.options().drafters
    assert str(address) == f"grpc://sglang-spec-drafters.{theirs}.svc:30009"
    assert introduce(target, drafter) == "chat"
    assert private_keys(tmp_path) == [tmp_path / "drafter/etc/sglang-spec/tls.key"]
    selector = during.all("Service")["sglang-spec-drafters"]["spec"]["selector"]
    assert [n for n in during.all("Deployment") if selects(selector, during.pod(n))] == ["small"]
    (policy,) = (policy["spec"] for policy in during.all("NetworkPolicy").values())
    assert selects(policy["podSelector"]["matchLabels"], during.pod("small"))
    peer = policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert selects(peer, targets.pod("llm-chat"))

    after = apply()
    assert all(after.pod(name) == before.pod(name) for name in ("small", "bystander"))
