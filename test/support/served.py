"""A real SGLang server, as its users and its operator see it."""

import collections
import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_spec.cli.servers import Server

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
ADMIN_KEY = "the-admin-key"
# With `ignore_eos` instead, SGLang would reserve all of a request's KV, and never retract.
NO_END = {"logit_bias": {"2": -100}}
TIMEOUT_S, REPEAT_S = 900, 300
CORES = sorted(os.sched_getaffinity(0))


def role(name, addresses):
    where = "--spectre-listen" if name == "draft" else "--spectre-drafters"
    return ["--speculative-algorithm", "SPECTRE", "--spectre-role", name, where, addresses]


def eventually(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.1)
    return result


def at_once(function, items, users=None):
    items = list(items)
    with ThreadPoolExecutor(users or len(items)) as pool:
        return list(pool.map(function, items))


class Served(Server):
    def __init__(self, model, flags=(), admin_key=ADMIN_KEY, **options):
        keys = ["--admin-api-key", admin_key] if admin_key else []
        super().__init__(model, [*flags, "--enable-metrics", *keys], **options)

    def start(self):
        if not self.running:
            self._allowed_tracebacks = 0
        return super().start()

    def terminate(self):
        """As Kubernetes does: SIGTERM, to the first process only."""
        os.kill(self.pid, signal.SIGTERM)

    def get(self, path):
        return requests.get(self.url + path, timeout=TIMEOUT_S)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=TIMEOUT_S, **options)

    def as_admin(self, path, body=None):
        return self.post(path, body, headers={"Authorization": f"Bearer {ADMIN_KEY}"})

    def admin(self, path, body=None):
        response = self.as_admin(path, body)
        assert response.ok, response.text
        return response

    def generate(self, prompt, tokens=32, fields=None, **params):
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt, **(fields or {})}
        body["sampling_params"] = {"temperature": 0, "max_new_tokens": tokens, **params}
        response = self.post("/generate", body)
        assert response.ok, response.text
        return response.json()

    def flush(self):
        self.admin("/flush_cache?timeout=120")

    @contextlib.contextmanager
    def asleep(self, weights=None):
        """As between the rollouts of RL. It wakes with the `weights` in that folder, if any."""
        self.admin("/pause_generation", {"mode": "retract"})
        self.admin("/release_memory_occupation", {})
        try:
            yield
        finally:
            self.admin("/resume_memory_occupation", {"tags": ["weights"]})
            if weights:
                self.admin("/update_weights_from_disk", {"model_path": str(weights)})
            self.admin("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
            self.admin("/continue_generation", {})

    def status(self):
        return self.get("/spectre").json()

    def drafters_up(self):
        return sum(drafter["up"] for drafter in self.status()["drafters"])

    @contextlib.contextmanager
    def settings(self, **changes):
        before = self.status()["settings"]
        self.admin("/spectre", changes)
        try:
            yield
        finally:
            self.admin("/spectre", {name: before[name] for name in changes})

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict, which at the end holds how far each counter has risen."""
        before, risen = self.status()["counters"], {}
        yield risen
        risen |= {key: n - before.get(key, 0) for key, n in self.status()["counters"].items()}

    @contextlib.contextmanager
    def probing(self, name):
        """See `support.probes`. Yields a list, which at the end holds what the probe has noted."""
        file, notes = self.log.with_name(f"{self.log.name}.{name}"), []
        file.touch()
        try:
            yield notes
        finally:
            notes += map(json.loads, file.rename(f"{file}.off").read_text().splitlines())

    def repeat_until(self, is_enough, ask, expected=None):
        """The answer and the counters' rise, from the first try whose counters are enough.

        No target waits for a drafter that reads a prompt, or for one that has lately been late. So
        on a crowded machine any one answer may get few of its drafts, whatever the settings.
        The answer of every try must be the `expected` one.
        """

        def attempt():
            with self.counting() as counters:
                answer = ask()
            assert expected is None or answer == expected
            return is_enough(collections.Counter(counters)) and (answer, counters)

        return eventually(attempt, REPEAT_S)

    def metric(self, name, **labels):
        """The sum of the matching series on /metrics."""
        text = self.get("/metrics").text
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def _tracebacks(self):
        return self.log.read_text().rpartition("Uvicorn running")[2].count("Traceback")

    @contextlib.contextmanager
    def allowing_tracebacks(self):
        """SGLang's routes log one for some of the requests that they refuse."""
        before = self._tracebacks()
        yield
        self._allowed_tracebacks += self._tracebacks() - before

    def assert_nothing_leaked(self):
        """When idle, SGLang checks that every KV page is accounted for, and exits if one is not."""
        eventually(lambda: not self.status().get("kv_tokens"))
        self.generate("Hello", 2)
        self.flush()
        self.check_alive()
        assert self._tracebacks() == self._allowed_tracebacks
