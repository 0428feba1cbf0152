"""The chart as `helm template` renders it."""

import json
import re

import pytest
import yaml

from sglang_spec.config.access import Access
from sglang_spec.config.live import NotPermitted, changed, settings_of

from .autoscalers import KEDA
from .links import introduce
from .manifests import (
    DRAFTER,
    EXAMPLES,
    PAIR,
    TARGET,
    admitted,
    prepare,
    render,
    selects,
    template,
    values_of,
)
from .tools import CHART, ROOT, run

TWO_BY_TWO = {
    "targets": [TARGET, {"name": "code", "model": "m", "drafters": ["tiny"]}],
    "drafters": [DRAFTER, {"name": "tiny", "model": "m"}],
}

SPANNING = {
    "targets": [TARGET | {"nodes": 2}, {"name": "code", "model": "m"}],
    "drafters": [DRAFTER],
}
OUTSIDERS = [{"namespaceSelector": {"matchLabels": {"team": "web"}}}]
ROUTER = {"router": {"enabled": True}}


def with_target(**values):
    return {**PAIR, "targets": [{**TARGET, **values}]}


def with_external(**values):
    return {"targets": [TARGET], "externalDrafters": [{"name": "theirs", **values}]}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_pass_lint_and_give_flags_that_a_launch_accepts(example, tmp_path):
    values = values_of(example)
    run("helm", "lint", "--strict", CHART, "--values=-", stdin=yaml.safe_dump(values))
    manifests = render(values)
    for role, key in (("target", "targets"), ("draft", "drafters")):
        for server in values.get(key, []):
            name = f"r-{server['name']}"
            options = prepare(manifests, name, tmp_path / name).options()
            assert (options.role, options.access.insecure) == (role, False)
            links = options.drafters if role == "target" else options.listen
            assert {address.scheme for address in links} == {"grpc"}


def test_no_example_or_page_shows_zmq_beyond_loopback():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/**/*.yaml")]
    exposed = re.compile(r"zmq://(?!127\.0\.0\.1:|host:port)[\w\[<$]")
    assert [file for file in files if exposed.search(file.read_text())] == []


@pytest.mark.parametrize("args", [["--spectre-dspark-path=o/h"], ["--spectre-dspark-path", "o/h"]])
def test_a_target_with_a_head_needs_no_drafter(args, tmp_path):
    options = prepare(render({"targets": [TARGET | {"args": args}]}), "r-chat", tmp_path).options()
    assert (options.dspark_path, options.drafters) == ("o/h", ())


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_a_target_that_keeps_all_prompts_needs_no_drafter_and_no_link(transport, tmp_path):
    manifests = render(
        {"targets": [TARGET | {"remote": "never"}], "link": {"transport": transport}}
    )
    options = prepare(manifests, "r-chat", tmp_path).options()
    assert (options.remote, options.drafters, options.access) == ("never", (), Access())
    assert manifests.pods().keys() == {"r-chat", "r-doctor"}
    assert (list(manifests.all("Secret")), list(manifests.all("Service"))) == (
        ["r-keys"],
        ["r-chat"],
    )


def test_a_target_that_keeps_all_prompts_reaches_only_a_drafter_that_it_names(tmp_path):
    never = {"model": "m", "remote": "never"}
    targets = [
        TARGET,
        never | {"name": "private"},
        never | {"name": "later", "drafters": ["small"]},
    ]
    manifests = render(PAIR | {"targets": targets})
    assert admitted(manifests, "r-small", 30009) == {"r-chat", "r-later"}
    assert "private" not in manifests.secret("r-tokens")["small.tokens"]
    later, small = (prepare(manifests, name, tmp_path / name) for name in ("r-later", "r-small"))
    assert (later.options().remote, introduce(later, small)) == ("never", "later")


def test_a_targets_policy_and_drafters_can_change_live_only_with_the_charts_keys(tmp_path):
    def options(**values):
        manifests = render(with_target(remote="on-request") | values)
        return prepare(manifests, "r-chat", tmp_path).options()

    assert options().remote == "on-request"
    for change in ({"remote": "always"}, {"drafters": ["grpc://r-other-link.ml.svc:30009"]}):
        assert change.items() <= settings_of(changed(options(), change)).items()
        with pytest.raises(NotPermitted):
            changed(options(httpKeys={"enabled": False}), change)


def test_every_default_can_be_set_on_one_server():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())["defaults"]
    spelt_out = {"targets": [TARGET | defaults], "drafters": [DRAFTER | defaults]}
    assert render(spelt_out).all("Deployment") == render(PAIR).all("Deployment")


@pytest.mark.parametrize(
    ("values", "place"),
    [
        ({**PAIR, "target": []}, "'target' not allowed"),
        ({"targets": [{"name": "chat"}]}, "missing property 'model'"),
        (with_target(replica=2), "'replica' not allowed"),
        (with_target(name="Chat_1"), "/targets/0/name"),
        (with_target(name="a" * 21), "/targets/0/name"),
        (with_target(model=""), "/targets/0/model"),
        (with_target(model="--help"), "/targets/0/model"),
        (with_target(replicas=-1), "/targets/0/replicas"),
        (with_target(args="--tp-size 2"), "/targets/0/args"),
        (with_target(args=["--tp-size", 2]), "/targets/0/args/1"),
        (with_target(sharedMemory="2 GB"), "/targets/0/sharedMemory"),
        (with_target(podLabels={"team": "a: b"}), "/targets/0/podLabels/team"),
        (with_target(drafters=[]), "/targets/0/drafters"),
        (with_target(remote=False), "/targets/0/remote"),
        (with_target(envFrom=[{"secret": "mine"}]), "/targets/0/envFrom/0"),
        ({**PAIR, "drafters": [DRAFTER | {"nodes": 2}]}, "'nodes' not allowed"),
        (with_external(url="http://host:30009"), "/externalDrafters/0/url"),
        (with_external(url="zmq://host"), "/externalDrafters/0/url"),
        (with_external(url="zmq://host:65536"), "/externalDrafters/0/url"),
        ({**PAIR, "link": {"transport": "tcp"}}, "/link/transport"),
        ({**PAIR, "ports": {"http": 80}}, "/ports/http"),
        ({**PAIR, "defaults": {"drain": {"timeoutSeconds": "2m"}}}, "/defaults/drain/timeout"),
        ({**PAIR, "networkPolicy": {"enabled": "no"}}, "/networkPolicy/enabled"),
    ],
)
def test_the_schema_refuses_a_bad_value_and_says_where(values, place):
    complaint = template(values, fails=True)
    assert "specifications of the schema" in complaint
    assert place in complaint


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "Give `targets` or `drafters`"),
        ({"targets": [TARGET]}, '"chat" has no drafter'),
        ({"drafters": [DRAFTER]}, 'Nobody may use the drafter "small"'),
        (with_target(drafters=["smal"]), 'names the drafter "smal"'),
        (with_target(name="small"), '"small" is used twice'),
        (with_target(name="small-link"), 'Rename "small-link"'),
        (with_target(args=["--port", "80"]), "Remove --port from"),
        (with_target(args=["--spectre-role=draft"]), "Remove --spectre-role from"),
        (with_target(args=["--spectre-remote=never"]), "Remove --spectre-remote from"),
        (with_target(remote="never"), 'Nobody may use the drafter "small"'),
        (with_target(args=["--tp-size 2"]), 'Split "--tp-size 2"'),
        (with_target(autoscaling={"minReplicas": 9}), "is above its `maxReplicas`"),
        (with_external(url="grpc://host:1"), "it needs `ca`"),
        (with_external(url="zmq://host:1", ca="-----BEGIN CERTIFICATE-----"), "Remove `ca`"),
        ({**PAIR, "ports": {"http": 30009}}, "must differ"),
        ({**PAIR, "modelCache": {"create": True, "existingClaim": "c"}}, "not both"),
        (with_target(autoscaling=KEDA | {"metrics": [{"type": "Pods"}]}), "not both"),
        (with_target(nodes=2, args=["--nnodes=2"]), "Remove --nnodes from"),
        (SPANNING | {"drafters": [DRAFTER | {"name": "chat-nodes"}]}, 'Rename "chat-nodes"'),
        (SPANNING | {"ports": {"http": 20000}}, "meet on 20000"),
        (with_target(name="router") | ROUTER, 'Rename "router"'),
        (PAIR | ROUTER | {"ports": {"http": 29000}}, "uses 29000 and 29001"),
        (PAIR | {"router": {"enabled": True, "image": None}}, "--reset-then-reuse-values"),
        (PAIR | {"router": {"enabled": True, "args": ["--api-key=k"]}}, "Remove --api-key from"),
        ({"drafters": [DRAFTER], **ROUTER}, "The router needs `targets`"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, cause):
    assert cause in template(values, fails=True)


@pytest.mark.parametrize("release", ["1st", "a.b", "r" * 38])
def test_a_release_name_that_no_service_could_have_is_refused(release):
    assert "release's name" in template(PAIR, release, fails=True)


def test_a_name_too_long_for_the_statefulsets_of_a_target_with_nodes_is_refused():
    assert "41 characters together" in template(with_target(name="chats", nodes=2), "r" * 37, True)


def test_a_server_gets_its_account_its_variables_and_its_init_containers():
    fetch = {"name": "fetch", "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}
    own = {"name": "own", "image": "tool", "securityContext": {"readOnlyRootFilesystem": False}}
    sources = [{"secretRef": {"name": "bucket"}}]
    cache = {"name": "SGLANG_CACHE_DIR", "value": "/cache/mine"}  # the chart sets it too
    values = with_target(
        serviceAccountName="reader", initContainers=[fetch, own], envFrom=sources, env=[cache]
    )
    spec = render(values).pod("r-chat")["spec"]
    (server,) = spec["containers"]
    inherited = {key: server[key] for key in ("image", "imagePullPolicy", "securityContext")}
    assert spec["initContainers"] == [fetch | inherited, own]
    assert (spec["serviceAccountName"], server["envFrom"]) == ("reader", sources)
    assert [variable for variable in server["env"] if variable["name"] == cache["name"]] == [cache]
    assert spec["automountServiceAccountToken"] is False


def test_only_the_first_node_takes_requests_and_all_nodes_reach_each_other():
    manifests = render(SPANNING | ROUTER | {"networkPolicy": {"httpFrom": OUTSIDERS}})
    nodes = {"r-chat", "r-chat-worker"}
    assert manifests.selected(manifests.all("Service")["r-chat"]["spec"]["selector"]) == {"r-chat"}
    # The controller would not make its headless Service if ours had the name.
    assert not manifests.all("LeaderWorkerSet").keys() & manifests.all("Service").keys()
    assert [admitted(manifests, node, 20000) for node in nodes] == [nodes, nodes]
    assert admitted(manifests, "r-small", 30009) == nodes | {"r-code"}
    assert admitted(manifests, "r-code", 30000) == {"r-router", "r-doctor"}
    assert admitted(manifests, "r-small", 30000) == {"r-doctor"}


def test_the_router_gets_no_admin_key_and_none_of_the_servers_gpus(tmp_path):
    defaults = {"resources": {"limits": {"nvidia.com/gpu": 1}}, "args": ["--tp-size=2"]}
    manifests = render(PAIR | ROUTER | {"defaults": defaults})
    router = prepare(manifests, "r-router", tmp_path)
    assert manifests.secret("r-keys")["admin-key"] not in repr(router)
    assert not re.search("gpu|tp-size", json.dumps(manifests.pod("r-router")))
    assert [r["resources"] for r in manifests.all("Role")["r-router"]["rules"]] == [["pods"]]


def test_text_reaches_the_server_as_it_was_written(tmp_path):
    words = [
        "$(HOME)",
        "$$",
        'a: "b" # c',
        "{{ .Values }}",
        "x\n- y",
        "`id`; 'é' <&> \\",
        "true",
        "",
    ]
    manifests = render(with_target(model="/models/my $(HOME)", args=words))
    argv = prepare(manifests, "r-chat", tmp_path).argv
    assert argv[3] == "--model-path=/models/my $(HOME)"
    assert argv[-len(words) :] == words


def test_a_servers_own_values_win_even_if_zero_or_false():
    own = {"replicas": 0, "disruptionBudget": {"enabled": False}, "image": {"tag": "mine"}}
    manifests = render({**with_target(**own), "defaults": {"replicas": 3}})
    replicas = {name: d["spec"]["replicas"] for name, d in manifests.all("Deployment").items()}
    assert replicas == {"r-chat": 0, "r-small": 3}
    assert list(manifests.all("PodDisruptionBudget")) == ["r-small"]
    assert manifests.pod("r-chat")["spec"]["containers"][0]["image"] == "sglang-spec:mine"


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_generated_credentials_admit_only_the_targets_that_use_a_drafter(transport, tmp_path):
    values = {**TWO_BY_TWO, "link": {"transport": transport}}
    manifests = render(values)
    chat, code, small = (
        prepare(manifests, f"r-{n}", tmp_path / n) for n in ("chat", "code", "small")
    )
    assert introduce(chat, small) == "chat"
    # `code` gets a way to `small`, but keeps the token that it was given.
    code.argv = [word.replace("r-tiny-link", "r-small-link") for word in code.argv]
    assert introduce(code, small) == "refused: token"


@pytest.mark.parametrize(
    ("link", "scheme"),
    [({}, "grpc"), ({"transport": "zmq"}, "zmq"), ({"tokenSecret": "mine"}, "grpc")],
)
def test_the_link_is_grpc_unless_zmq_is_chosen(link, scheme):
    (container,) = render(PAIR | {"link": link}).pod("r-small")["spec"]["containers"]
    assert f"--spectre-listen={scheme}://0.0.0.0:30009" in container["args"]


def test_a_target_can_be_the_guest_of_another_release(tmp_path):
    guests = [{"name": "chat", "namespace": "other"}]
    host = render({"drafters": [DRAFTER], "guests": guests})
    ca = host.secret("r-authority")["ca.crt"]
    values = with_external(url="grpc://r-small-link.ml.svc:30009", ca=ca)
    guest = render({**values, "link": {"tokenSecret": "given"}})
    guest.objects.append({**host.all("Secret")["r-tokens"], "metadata": {"name": "given"}})
    target = prepare(guest, "r-chat", tmp_path / "target")
    assert introduce(target, prepare(host, "r-small", tmp_path / "drafter")) == "chat"
    (peer,) = host.all("NetworkPolicy")["r-small"]["spec"]["ingress"][1]["from"]
    assert peer == {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "other"}}}


def test_with_secrets_of_ones_own_nothing_is_random(tmp_path):
    link = {"tokenSecret": "r-tokens", "tlsSecret": "r-small-tls"}
    values = {**PAIR, "link": link, "httpKeys": {"secret": "r-keys"}}
    assert template(values) == template(values)
    manifests = render(values)
    assert not manifests.all("Secret")
    manifests.objects += render(PAIR).all("Secret").values()
    pair = (prepare(manifests, name, tmp_path / name) for name in ("r-chat", "r-small"))
    assert introduce(*pair) == "chat"


def test_a_target_dials_the_headless_service_of_each_of_its_drafters(tmp_path):
    manifests = render(TWO_BY_TWO)
    for target, expected in (("r-chat", ["r-small", "r-tiny"]), ("r-code", ["r-tiny"])):
        reached = []
        for address in prepare(manifests, target, tmp_path / target).options().drafters:
            service = manifests.all("Service")[address.host.removesuffix(".ml.svc")]["spec"]
            assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", address.port)
            names = manifests.all("Deployment")
            reached += [n for n in names if selects(service["selector"], manifests.pod(n))]
        assert reached == expected


def test_only_a_drafters_own_targets_may_reach_its_link():
    manifests = render(TWO_BY_TWO)
    assert admitted(manifests, "r-small", 30009) == {"r-chat"}
    assert admitted(manifests, "r-tiny", 30009) == {"r-chat", "r-code"}
    assert admitted(manifests, "r-small", 30000) == "anyone"
    unused = render({"drafters": [DRAFTER], "link": {"tokenSecret": "mine"}})
    assert admitted(unused, "r-small", 30009) == set()


@pytest.mark.parametrize(
    ("autoscaling", "kind"),
    [({"enabled": True}, "HorizontalPodAutoscaler"), (KEDA, "ScaledObject")],
)
def test_one_autoscaler_owns_each_servers_replicas(autoscaling, kind):
    manifests = render(SPANNING | {"defaults": {"autoscaling": autoscaling}})
    scalers = [item for item in manifests.objects if "scaleTargetRef" in item.get("spec", {})]
    assert [scaler["kind"] for scaler in scalers] == [kind] * 3
    for scaler in scalers:
        reference = scaler["spec"]["scaleTargetRef"]
        scaled = manifests.all(reference["kind"])[reference["name"]]
        assert scaled["apiVersion"] == reference["apiVersion"]
        assert "replicas" not in scaled["spec"]


def test_monitoring_covers_each_server_once_and_only_this_release(tmp_path):
    on = {"enabled": True}
    rule = {**on, "runbookUrl": "https://wiki.example/spec"}
    monitoring = {"serviceMonitor": on, "prometheusRule": rule, "dashboards": on}
    manifests = render(PAIR | ROUTER | {"monitoring": monitoring})

    (monitor,) = (m["spec"] for m in manifests.all("ServiceMonitor").values())
    scraped = [
        (name, port["port"])
        for name, service in manifests.all("Service").items()
        for port in service["spec"]["ports"]
        if selects(monitor["selector"]["matchLabels"], service)
        and port["name"] in [endpoint["port"] for endpoint in monitor["endpoints"]]
    ]
    assert scraped == [("r-chat", 30000), ("r-small", 30000), ("r-router", 29000)]

    (rules,) = (r["spec"] for r in manifests.all("PrometheusRule").values())
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    for alert in rules["groups"][0]["rules"]:
        assert 'namespace="ml", job=~"r-chat|r-small"' in alert["expr"]
        assert re.fullmatch(r"https://wiki\.example/spec#\w+", alert["annotations"]["runbook_url"])

    boards = manifests.all("ConfigMap")["r-dashboards"]["data"]
    files = (CHART / "files/dashboards").iterdir()
    assert {name: json.loads(text) for name, text in boards.items()} == {
        file.name: json.loads(file.read_text()) for file in files
    }
