"""The chart's containers as real servers, with a real Prometheus. The tests run in order."""

import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.config.metrics import METRICS

from . import boards
from .manifests import prepare, render
from .tools import CHART, daemon, find

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
JOBS = {"target": "r-chat", "drafter": "r-small"}


def call(url, body=None, key=None):
    """(status, text)"""
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@dataclasses.dataclass
class Pair:
    manifests: object
    servers: dict
    warm_counters: dict | None = None  # the target's, after SGLang's own warm-up request

    def key(self, name):
        return self.manifests.secret("r-keys")[name]

    def probe(self, job, kind):
        (container,) = self.manifests.pod(job)["spec"]["containers"]
        return call(self.servers[job].url + container[kind]["httpGet"]["path"])[0]

    def status(self, job):
        return json.loads(call(f"{self.servers[job].url}/spectre", key=self.key("api-key"))[1])

    def drafters_up(self):
        return sum(drafter["up"] for drafter in self.status("r-chat")["drafters"])

    def generate(self, job, tokens, topic="a lighthouse", judged=False):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        sampling |= {} if judged else {"custom_params": {"spectre_parse": False}}
        body = {"text": f"A story about {topic}:", "sampling_params": sampling, "stream": True}
        status, text = call(f"{self.servers[job].url}/generate", body, self.key("api-key"))
        assert status == 200, text
        return json.loads(re.findall(r"data: (\{.*)", text)[-1])["meta_info"]

    def helm_test(self, folder):
        doctor = prepare(self.manifests, "r-doctor", folder)
        urls = {f"{job}.ml.svc:30000": f"{HOST}:{s.port}" for job, s in self.servers.items()}
        flags = [re.sub(r"(?<=http://).*", lambda m: urls[m[0]], word) for word in doctor.argv[1:]]
        command = [Path(sys.executable).with_name(doctor.argv[0]), *flags]
        return subprocess.run(command, env=os.environ | doctor.env, capture_output=True, text=True)


def server_of(manifests, job, folder, core):
    """Only what a pod's own network and mounts would give is changed: hosts, ports and folders."""
    container = prepare(manifests, job, folder / job)
    Path(HF_HOME).mkdir(parents=True, exist_ok=True)
    Path(container.env["HF_HOME"]).symlink_to(HF_HOME)
    assert container.argv[:4] == ["python3", "-m", "sglang.launch_server", f"--model-path={MODEL}"]
    port = free_port()
    flags = [
        re.sub(r"0\.0\.0\.0|r-small-link\.ml\.svc", HOST, word).replace("=30000", f"={port}")
        for word in container.argv[4:]
    ]
    log = folder / f"{job}.log"
    return Server(MODEL, flags, cores=[core], log=log, port=port, env=container.env)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    find("prometheus")
    folder, cores = tmp_path_factory.mktemp("pair"), sorted(os.sched_getaffinity(0))
    values = yaml.safe_load((CHART / "examples/cpu.yaml").read_text())
    # With equal models speculation cannot pay, and a target left to choose would stop drafting.
    insist = ["--spectre-mode=ordinary", "--spectre-verify-budget=full"]
    insist += ["--spectre-parse=all", "--spectre-parse-threshold=0"]
    values["targets"][0] |= {"model": MODEL, "args": insist}
    values["link"] = {"transport": "zmq"}  # a certificate would name the Service, not loopback
    manifests = render(values | {"ports": {"link": free_port()}})
    with contextlib.ExitStack() as stack:
        servers = {
            job: stack.enter_context(server_of(manifests, job, folder, core))
            for job, core in zip(JOBS.values(), (cores[0], cores[-1]), strict=True)
        }
        for server in servers.values():
            server.wait_ready()
        started = Pair(manifests, servers)
        until(started.drafters_up)
        started.warm_counters = started.status("r-chat")["counters"]
        yield started


@pytest.fixture(scope="module")
def ask(pair, tmp_path_factory):
    """Puts the pair under load while Prometheus scrapes it, and gives a way to ask Prometheus."""
    folder, url = tmp_path_factory.mktemp("prometheus"), f"http://{HOST}:{free_port()}"
    scrapes = [
        {
            "job_name": job,
            "static_configs": [{"targets": [f"{HOST}:{s.port}"], "labels": {"namespace": "ml"}}],
        }
        for job, s in pair.servers.items()
    ]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    flags = (
        f"--config.file={folder / 'config.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={url.removeprefix('http://')}",
    )

    def query(expression):
        status, text = call(f"{url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        assert status == 200, text
        return [(r["metric"], float(r["value"][1])) for r in json.loads(text)["data"]["result"]]

    def both_scraped_since(moment):
        with contextlib.suppress(OSError, AssertionError):  # while it starts
            return len(query(f"up == 1 and timestamp(up) > {moment}")) == 2

    with daemon("prometheus", *flags, folder=folder) as prometheus:
        # A rate needs a series to have been seen before it grows, so the load comes twice.
        for topic in ("a lighthouse", "a fox"):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                jobs = [("r-chat", 64), ("r-chat", 48), ("r-small", 32)]
                for future in [pool.submit(pair.generate, *job, topic) for job in jobs]:
                    future.result()
            pair.generate("r-chat", 9, topic, judged=True)
            moment = time.time() + 1
            prometheus.until(lambda: both_scraped_since(moment))  # noqa: B023
        yield query


@pytest.mark.parametrize("job", JOBS.values())
def test_probes_answer_with_no_key_and_are_not_taken_for_users(pair, job):
    def own_time():
        return pair.status("r-small")["counters"]["tenant_seconds.own"]

    before = own_time()
    assert [pair.probe(job, kind) for kind in PROBES] == [200, 200, 200]
    assert own_time() == before


def test_the_target_decodes_with_the_drafters_drafts(pair):
    assert pair.generate("r-chat", 32)["spec_accept_length"] > 1
    assert pair.status("r-chat")["counters"]["source_tokens.remote.accepted"] > 0
    assert [target["identity"] for target in pair.status("r-small")["targets"]] == ["chat"]


def test_the_switch_needs_the_admin_key(pair):
    url = f"{pair.servers['r-chat'].url}/spectre"
    keys = (None, pair.key("api-key"), pair.key("admin-key"))
    assert [call(url, {"state": "on"}, key)[0] for key in keys] == [401, 401, 200]


def test_helm_tests_command_passes(pair, tmp_path):
    done = pair.helm_test(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", JOBS)
def test_every_query_of_every_panel_returns_data(ask, name):
    board, variables = boards.load(name), {"__rate_interval": "10m"}
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            asked = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"])
            found = {labels[asked[2]] for labels, _ in ask(boards.fill(asked[1], variables))}
            assert len(found) == 1, variable
            variables[variable["name"]] = variable.get("allValue") or found.pop()
    assert variables["job"] == JOBS[name]
    answers = {title: ask(boards.fill(q, variables)) for title, q in boards.queries(board)}
    assert answers
    empty = [t for t, found in answers.items() if not any(math.isfinite(v) for _, v in found)]
    assert not empty


@pytest.mark.parametrize("name", JOBS)
def test_a_server_exposes_exactly_the_metrics_declared_for_its_role(ask, name):
    series = ask(f'{{__name__=~"sglang_spec_.*", job="{JOBS[name]}"}}')
    declared = {m.exposed_name for m in METRICS if m.role in (None, boards.ROLES[name])}
    assert {labels["__name__"] for labels, _ in series} == declared


def test_prometheus_has_the_counts_of_the_status_route(pair, ask):
    counters = pair.status("r-chat")["counters"]
    expected = {o: counters[f"draft_tokens.{o}"] for o in ("accepted", "rejected", "pruned")}
    assert {m["outcome"]: v for m, v in ask("sglang_spec_draft_tokens_total")} == expected


def test_prometheus_has_parses_outcomes(pair, ask):
    before = pair.warm_counters
    risen = {
        labels["outcome"]: n - before[f"parse_requests.{labels['outcome']}"]
        for labels, n in ask("sglang_spec_parse_requests_total")
    }
    assert {outcome: n for outcome, n in risen.items() if n} == {"whole": 2}
    ((_, kept),) = ask('sglang_spec_parse_tokens_total{fate="kept"}')
    assert kept - before["parse_tokens.kept"] == 16


def test_a_route_that_cannot_report_judged_tokens_answers_exactly(pair):
    body = {"model": MODEL, "input": "Tell a story.", "max_output_tokens": 12}
    before = pair.status("r-chat")["counters"]["parse_tokens.kept"]
    assert call(f"{pair.servers['r-chat'].url}/v1/responses", body, pair.key("api-key"))[0] == 200
    assert pair.status("r-chat")["counters"]["parse_tokens.kept"] == before


def test_a_stopping_drafter_finishes_its_user_and_the_target_carries_on(pair, ask, tmp_path):
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
    (no_drafter,) = (rule["expr"] for rule in rules if rule["alert"] == "SglangSpecNoDrafter")
    assert not ask(no_drafter)

    drafter, steps = pair.servers["r-small"], pair.status("r-small")["counters"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        user = pool.submit(pair.generate, "r-small", 400)
        until(
            lambda: (
                pair.status("r-small")["counters"]["tenant_seconds.own"]
                > steps["tenant_seconds.own"]
            )
        )
        os.kill(drafter.pid, signal.SIGTERM)  # as a kubelet does: the first process only
        until(lambda: pair.probe("r-small", "readinessProbe") == 503)
        assert pair.generate("r-chat", 8)["completion_tokens"] == 8
        assert user.result()["completion_tokens"] == 400
    until(lambda: not drafter.running)

    until(lambda: ask(no_drafter))
    assert [labels["job"] for labels, _ in ask(no_drafter)] == ["r-chat"]
    assert [pair.probe("r-chat", kind) for kind in PROBES] == [200, 200, 200]
    assert pair.generate("r-chat", 8)["completion_tokens"] == 8
    done = pair.helm_test(tmp_path)
    assert done.returncode == 1
    assert "2 failed" in done.stdout
