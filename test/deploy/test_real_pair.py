"""The chart's containers as real servers, with a real Prometheus. The tests run in order."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path
from unittest import mock

import psutil
import pytest
import requests
import yaml
from sglang.srt.environ import envs, third_party_cache_defaults

from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.config.metrics import METRICS
from support import tiny_models
from support.served import eventually

from . import autoscalers, boards, router
from .manifests import prepare, render
from .tools import CHART, call, daemon

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
JOBS = {"target": "r-chat", "drafter": "r-small"}
# Before 0.27, prometheus-client gives Prometheus 2 `sglang_` for `sglang:`. A second scrape of each
# server, under a namespace of its own, renames the series in the same way.
UNDERSCORES = {
    "source_labels": ["__name__"],
    "regex": "sglang:(.*)",
    "target_label": "__name__",
    "replacement": "sglang_$1",
}
RENAMINGS = {"ml": [], "underscores": [UNDERSCORES]}


@dataclasses.dataclass
class Pair:
    manifests: object
    servers: dict
    warm_counters: dict | None = None  # the target's, after SGLang's own warm-up request
    prometheus_url: str = ""

    def key(self, name):
        return self.manifests.secret("r-keys")[name]

    def passes(self, job, kind):
        (container,) = self.manifests.pod(job)["spec"]["containers"]
        probe, server = container[kind], self.servers[job]
        if "httpGet" in probe:
            return call(server.url + probe["httpGet"]["path"])[0] == 200
        words = [word.replace("30000", str(server.port)) for word in probe["exec"]["command"]]
        proxied = os.environ | {"http_proxy": f"http://{HOST}:{free_port()}", "no_proxy": ""}
        return subprocess.run([sys.executable, *words[1:]], env=proxied).returncode == 0

    def has_started(self):
        for server in self.servers.values():
            server.check_alive()
        with contextlib.suppress(OSError):
            return all(self.passes(job, "startupProbe") for job in self.servers)

    @contextlib.contextmanager
    def stuck(self, job):
        """Its HTTP server goes on, and its scheduler does not."""
        children = psutil.Process(self.servers[job].pid).children(recursive=True)
        with contextlib.ExitStack() as stack:
            for child in children:
                child.suspend()
                stack.callback(child.resume)
            yield

    def status(self, job):
        return json.loads(call(f"{self.servers[job].url}/spectre", key=self.key("api-key"))[1])

    def set_state(self, state):
        url = f"{self.servers['r-chat'].url}/spectre"
        assert call(url, {"state": state}, self.key("admin-key"))[0] == 200

    def drafters_up(self):
        return sum(drafter["up"] for drafter in self.status("r-chat")["drafters"])

    def request(self, url, tokens, topic="a lighthouse", judged=False):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        sampling |= {} if judged else {"custom_params": {"spectre_parse": False}}
        body = {"text": f"A story about {topic}:", "sampling_params": sampling, "stream": True}
        headers = {"Authorization": f"Bearer {self.key('api-key')}"}
        response = requests.post(
            f"{url}/generate", json=body, headers=headers, stream=True, timeout=120
        )
        assert response.ok, response.text
        return (json.loads(line[5:]) for line in response.iter_lines() if b"meta_info" in line)

    def generate(self, job, *args, **options):
        return last_info(self.request(self.servers[job].url, *args, **options))

    def gets_drafts(self, url=None, topic="a lighthouse"):
        """On a busy machine, a tiny model may finish an answer before any draft has come."""
        url = url or self.servers["r-chat"].url
        return eventually(lambda: last_info(self.request(url, 32, topic))["spec_accept_length"] > 1)

    def helm_test(self, folder):
        doctor = prepare(self.manifests, "r-doctor", folder)
        urls = {f"{job}.ml.svc:30000": f"{HOST}:{s.port}" for job, s in self.servers.items()}
        flags = [re.sub(r"(?<=http://).*", lambda m: urls[m[0]], word) for word in doctor.argv[1:]]
        command = [Path(sys.executable).with_name(doctor.argv[0]), *flags]
        return subprocess.run(command, env=os.environ | doctor.env, capture_output=True, text=True)


def last_info(events):
    return list(events)[-1]["meta_info"]


def server_of(manifests, job, model, folder, **injected):
    """Only what a pod's own network and mounts would give is changed: hosts, ports and folders."""
    container, port = prepare(manifests, job, folder / job, **injected), free_port()
    assert container.argv[:3] == ["python3", "-m", "sglang.launch_server"]
    path, *flags = [
        re.sub(r"0\.0\.0\.0|r-small-link\.ml\.svc", HOST, word).replace("=30000", f"={port}")
        for word in container.argv[3:]
    ]
    path = path.removeprefix("--model-path=")
    Path(path).symlink_to(model)
    return Server(path, flags, log=folder / f"{job}.log", port=port, env=container.env)


def cpu_example(*target_args):
    values = yaml.safe_load((CHART / "examples/cpu.yaml").read_text())
    # With equal models speculation cannot pay, and a target left to choose would stop drafting.
    insist = ["--spectre-mode=ordinary", "--spectre-verify-budget=full", "--spectre-lookup=off"]
    small = ["--max-total-tokens=4096", "--max-running-requests=8"]
    values["targets"][0] |= {"model": "/cache/model", "args": [*small, *insist, *target_args]}
    values["drafters"][0] |= {"model": "/cache/model", "args": small}
    values["defaults"]["env"] = [{"name": "SGLANG_HEALTH_CHECK_TIMEOUT", "value": "1"}]
    values["link"] = {"transport": "zmq"}  # a certificate would name the Service, not loopback
    return values | {"ports": {"link": free_port()}, "router": {"enabled": True}}


@contextlib.contextmanager
def started(manifests, servers):
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.enter_context(server)
        pair = Pair(manifests, servers)
        eventually(pair.has_started, 900)
        eventually(pair.drafters_up)
        pair.warm_counters = pair.status("r-chat")["counters"]
        yield pair


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.qwen3(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    manifests = render(cpu_example("--spectre-parse=all", "--spectre-parse-threshold=0"))
    servers = {job: server_of(manifests, job, model, folder) for job in JOBS.values()}
    # Prometheus waits some seconds before its first scrape, so it starts first.
    with scraping(servers, folder) as url, started(manifests, servers) as running:
        running.prometheus_url = url
        yield running


@contextlib.contextmanager
def scraping(servers, folder):
    url = f"http://{HOST}:{free_port()}"
    scrapes = [
        {
            "job_name": f"{namespace}/{job}",
            "static_configs": [
                {
                    "targets": [f"{HOST}:{server.port}"],
                    "labels": {"namespace": namespace, "job": job, "pod": job},
                }
            ],
            "metric_relabel_configs": renamings,
        }
        for job, server in servers.items()
        for namespace, renamings in RENAMINGS.items()
    ]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    flags = (
        f"--config.file={folder / 'config.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={url.removeprefix('http://')}",
    )
    with daemon("prometheus", *flags, folder=folder):
        yield url


@pytest.fixture(scope="module")
def ask(pair):
    """Puts the pair under load while Prometheus scrapes it, and gives a way to ask Prometheus."""

    def query(expression):
        encoded = urllib.parse.urlencode({"query": expression})
        status, text = call(f"{pair.prometheus_url}/api/v1/query?{encoded}")
        assert status == 200, text
        return [(r["metric"], float(r["value"][1])) for r in json.loads(text)["data"]["result"]]

    def all_scraped_since(moment):
        with contextlib.suppress(OSError, AssertionError):  # while it starts
            scraped = query(f"up == 1 and timestamp(up) > {moment}")
            return len(scraped) == len(JOBS) * len(RENAMINGS)

    # A rate needs a series to have been seen before it grows, so the load comes twice.
    for topic in ("a lighthouse", "a fox"):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = [("r-chat", 64), ("r-chat", 48), ("r-small", 32)]
            for future in [pool.submit(pair.generate, *job, topic) for job in jobs]:
                future.result()
        pair.gets_drafts(topic=topic)
        pair.generate("r-chat", 9, topic, judged=True)
        pair.set_state("shadow")
        pair.generate("r-chat", 16, topic)
        pair.set_state("on")
        eventually(functools.partial(all_scraped_since, time.time() + 1))
    return query


@pytest.mark.parametrize("job", JOBS.values())
def test_probes_answer_with_no_key_and_are_not_taken_for_users(pair, job):
    def own_time():
        return pair.status("r-small")["counters"]["tenant_seconds.own"]

    before = own_time()
    assert all(pair.passes(job, kind) for kind in PROBES)
    assert own_time() == before


def test_the_target_decodes_with_the_drafters_drafts(pair):
    assert pair.gets_drafts()
    assert pair.status("r-chat")["counters"]["source_tokens.remote.accepted"] > 0
    assert [target["identity"] for target in pair.status("r-small")["targets"]] == ["chat"]


def test_the_switch_needs_the_admin_key(pair):
    url = f"{pair.servers['r-chat'].url}/spectre"
    keys = (None, pair.key("api-key"), pair.key("admin-key"))
    assert [call(url, {"state": "on"}, key)[0] for key in keys] == [401, 401, 200]


def test_the_router_serves_holders_of_the_api_key_and_shows_them_no_other(pair, tmp_path):
    target = pair.servers["r-chat"].url
    with router.running(pair.manifests, tmp_path, workers=[target]) as url:
        assert pair.gets_drafts(url)
        assert call(f"{url}/generate", {"text": "Hello"})[0] == 401
        assert call(f"{url}/get_server_info")[0] == 401
        for route in ("get_server_info", "get_model_info", "engine_metrics", "v1/models"):
            status, text = call(f"{url}/{route}", key=pair.key("api-key"))
            assert status == 200, route
            assert pair.key("admin-key") not in text, route
            assert pair.key("router-key") not in text, route


def test_compiled_kernels_go_to_the_cache_volume(pair, tmp_path):
    container = prepare(pair.manifests, "r-chat", tmp_path)
    with mock.patch.dict(os.environ, container.env):
        own = (envs.SGLANG_JIT_CACHE_DIR.get(), envs.SGLANG_DG_CACHE_DIR.get())
        folders = [*own, *third_party_cache_defaults().values()]
    assert all(Path(folder).is_relative_to(tmp_path / "cache") for folder in folders)


def test_helm_tests_command_passes(pair, tmp_path):
    done = pair.helm_test(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("namespace", RENAMINGS)
@pytest.mark.parametrize("name", JOBS)
def test_every_query_of_every_panel_returns_data(ask, name, namespace):
    board, variables = boards.load(name), {"__rate_interval": "10m", "__range": "10m"}
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            asked = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"])
            found = {labels[asked[2]] for labels, _ in ask(boards.fill(asked[1], variables))}
            (chosen,) = found & {namespace} if asked[2] == "namespace" else found
            variables[variable["name"]] = chosen
    assert variables["job"] == JOBS[name]
    answers = {title: ask(boards.fill(q, variables)) for title, q in boards.queries(board)}
    assert answers
    empty = [t for t, found in answers.items() if not any(math.isfinite(v) for _, v in found)]
    assert not empty


@pytest.mark.parametrize("name", JOBS)
def test_a_server_exposes_exactly_the_metrics_declared_for_its_role(ask, name):
    def names(pattern):
        series = ask(f'{{__name__=~"{pattern}", job="{JOBS[name]}", namespace="ml"}}')
        return {labels["__name__"] for labels, _ in series}

    declared = {m.exposed_name for m in METRICS if m.role in (None, boards.ROLES[name])}
    assert names("sglang_spec_.*") == declared
    # With an underscore, the names of SGLang's own speculative metrics begin as ours do.
    theirs = {metric.replace(":", "_") for metric in names("sglang:spec_.*")}
    assert theirs.isdisjoint(declared)


@pytest.mark.parametrize("job", JOBS.values())
def test_each_query_of_an_autoscaler_returns_one_number(ask, job):
    queries = [*autoscalers.of_keda(job), *autoscalers.of_adapter(job)]
    assert {len(ask(query)) for query in queries} == {1}


def test_prometheus_has_the_counts_of_the_status_route(pair, ask):
    counters = pair.status("r-chat")["counters"]
    expected = {o: counters[f"draft_tokens.{o}"] for o in ("accepted", "rejected", "pruned")}
    assert {
        m["outcome"]: v for m, v in ask('sglang_spec_draft_tokens_total{namespace="ml"}')
    } == expected


def test_prometheus_has_parses_outcomes(pair, ask):
    before = pair.warm_counters
    risen = {
        labels["outcome"]: n - before[f"parse_requests.{labels['outcome']}"]
        for labels, n in ask('sglang_spec_parse_requests_total{namespace="ml"}')
    }
    assert {outcome: n for outcome, n in risen.items() if n} == {"whole": 2}
    ((_, kept),) = ask('sglang_spec_parse_tokens_total{fate="kept", namespace="ml"}')
    assert kept - before["parse_tokens.kept"] == 16


def test_a_route_that_cannot_report_judged_tokens_answers_exactly(pair):
    body = {
        "model": pair.servers["r-chat"].model,
        "input": "Tell a story.",
        "max_output_tokens": 12,
    }
    before = pair.status("r-chat")["counters"]["parse_tokens.kept"]
    assert call(f"{pair.servers['r-chat'].url}/v1/responses", body, pair.key("api-key"))[0] == 200
    assert pair.status("r-chat")["counters"]["parse_tokens.kept"] == before


def test_liveness_fails_while_a_server_is_stuck_and_then_makes_it_ready_again(pair):
    with pair.stuck("r-chat"):
        assert call(f"{pair.servers['r-chat'].url}/health_generate")[0] == 503
        assert not pair.passes("r-chat", "livenessProbe")
    assert pair.generate("r-chat", 8)["completion_tokens"] == 8
    assert not pair.passes("r-chat", "readinessProbe")  # serving does not bring SGLang back
    eventually(lambda: pair.passes("r-chat", "livenessProbe"))
    assert pair.passes("r-chat", "readinessProbe")


def test_a_stopping_drafter_finishes_its_user_and_the_target_carries_on(pair, ask, tmp_path):
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
    (no_drafter,) = (rule["expr"] for rule in rules if rule["alert"] == "SglangSpecNoDrafter")
    assert not ask(no_drafter)

    drafter = pair.servers["r-small"]
    user = pair.request(drafter.url, 1000)
    next(user)
    with pair.stuck("r-small"):  # or the answer would end before SGLang looks for one to wait for
        os.kill(drafter.pid, signal.SIGTERM)  # as a kubelet does: the first process only
        eventually(lambda: not pair.passes("r-small", "readinessProbe"))
        assert pair.generate("r-chat", 8)["completion_tokens"] == 8
        eventually(lambda: "Remaining number of requests 1" in drafter.log.read_text())
    assert last_info(user)["completion_tokens"] == 1000
    eventually(lambda: not drafter.running)

    eventually(lambda: ask(no_drafter))
    assert {labels["job"] for labels, _ in ask(no_drafter)} == {"r-chat"}
    assert all(pair.passes("r-chat", kind) for kind in PROBES)
    assert pair.generate("r-chat", 8)["completion_tokens"] == 8
    done = pair.helm_test(tmp_path)
    assert done.returncode == 1
    assert "2 failed" in done.stdout


@pytest.mark.slow
def test_a_target_on_two_nodes_decodes_with_drafts_and_both_nodes_drain(model, tmp_path):
    values = cpu_example("--tp-size=2")
    values["targets"][0]["nodes"] = 2
    manifests, meeting = render(values), f"{HOST}:{free_port()}"
    servers = {"r-small": server_of(manifests, "r-small", model, tmp_path)}
    for rank, job in enumerate(("r-chat", "r-chat-worker")):
        node = server_of(
            manifests, job, model, tmp_path, LWS_WORKER_INDEX=str(rank), LWS_LEADER_ADDRESS="l"
        )
        node.flags = [flag.replace("=l:20000", f"={meeting}") for flag in node.flags]
        servers[job] = node
    with started(manifests, servers) as group:
        assert all(group.passes(job, kind) for job in servers for kind in PROBES)
        assert group.gets_drafts()
        assert group.status("r-chat")["counters"]["source_tokens.remote.accepted"] > 0
        os.kill(servers["r-chat-worker"].pid, signal.SIGTERM)
        assert group.generate("r-chat", 32)["completion_tokens"] == 32
        os.kill(servers["r-chat"].pid, signal.SIGTERM)
        eventually(lambda: not (servers["r-chat"].running or servers["r-chat-worker"].running))
