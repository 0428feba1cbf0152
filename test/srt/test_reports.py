"""What a target says about its drafters, and about its own errors."""

import types

import numpy as np
import pytest
from policy.simulated import KNEE, profile
from prometheus_client.multiprocess import MultiProcessCollector

from sglang_spec.config import limits
from sglang_spec.config.metrics import FALLBACKS, MAX_PEER_LABELS
from sglang_spec.config.options import Options
from sglang_spec.policy.cost import CostModel
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.drafters import Drafters
from sglang_spec.policy.target.planner import Planner
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.policy.target.round import Block, Times
from sglang_spec.protocol import messages as m
from sglang_spec.srt import guard, telemetry
from sglang_spec.srt.target import network, requests
from sglang_spec.transport.base import Found, Gone, Peer, Received

OPTIONS = Options(role="target", lookup="off")


class Wire:
    """In place of the transport."""

    def __init__(self):
        self.events, self.sent, self.wakers, self.follow = [], [], list, list

    def receive(self, _timeout_s):
        events, self.events = self.events, []
        return events

    def send(self, _peer, message):
        self.sent.append(message)


class Target:
    def __init__(self, wire):
        self.wire, self.stats = wire, Stats()
        hello = m.Hello(0, [m.VERSION], "large", [1])
        self._drafters = Drafters(RequestTable(4, 100), hello, (), self.stats, seed=0)
        reporter = telemetry.Telemetry(self.stats, OPTIONS, leader=True)
        self.network = network.DrafterNetwork(OPTIONS, self._drafters, reporter, leader=True)
        self.planner = Planner(OPTIONS, CostModel(KNEE), self._drafters, self.network)

    def hears(self, *events):
        self.wire.events += events
        self.network.receive()
        self.network.send()
        self.network.summarize()

    def meets(self, name, *, room, limit=""):
        self.hears(Found(Peer(name)))
        session = self.wire.sent[-1].session
        self.hears(Received(Peer(name), m.Welcome(session, 2, "small", 100)))
        self.hears(Received(Peer(name), m.Trees(session, 0, 0, 0.001, 0, room, 100, limit)))
        self._drafters.by_address[name].link.round_trip_s = 0.0  # that echo was of no update

    def drafters(self):
        return self.network.status(self.planner)["drafters"]

    def decodes(self):
        """One request, whose rounds end with it. Returns what then limits drafting."""
        planner, block = self.planner, Block(np.ones((1, 1), np.int64), np.ones(1, np.int64))
        entries = np.array([planner.requests.admit(TargetReq(np.ones(5, np.int32), 5, 99))])
        for _ in range(20):
            plan = planner.choose(planner.begin(entries, np.array([99])), block, has_gap=True)
            planner.account(planner.announce(plan), block, Times(0.2, 0.0))
        running = self.limit()
        self._drafters.release(entries[0])
        return running

    def limit(self):
        return (self.network.status(self.planner)["limit"] or {}).get("cause")


@pytest.fixture
def target(monkeypatch):
    wire, no_metrics = Wire(), types.SimpleNamespace(enable_metrics=False)
    monkeypatch.setattr(network, "connect", lambda *_: wire)
    monkeypatch.setattr(telemetry, "get_observability", lambda: no_metrics)
    return Target(wire)


def test_a_drafter_that_never_answered_has_no_hit_rate(target):
    target.hears(Found(Peer("silent")))
    assert target.stats.gauges["hit_rate", "silent"] == 0
    assert target.drafters()[0]["state"] == "down"


@pytest.mark.parametrize(
    ("room", "limit", "state", "setting"),
    [
        (0, "paused", "paused", "`state`"),
        (0, "cap", "refusing", "--spectre-max-batch-size"),
        (8, "users", "up", "--spectre-tenant-slowdown"),
        (8, "kv", "up", "--spectre-draft-kv-share"),
    ],
)
def test_a_drafters_limit_is_named_with_the_setting_that_changes_it(
    target, room, limit, state, setting
):
    target.meets("pod", room=room, limit=limit)
    (drafter,) = target.drafters()
    assert (drafter["state"], drafter["limit"]["cause"]) == (state, limit)
    assert setting in drafter["limit"]["advice"]
    assert target.stats.gauges["drafter_paused", "pod"] == (state == "paused")


def test_a_drafter_that_is_shunned_for_slowing_the_target_is_named(target):
    target.meets("pod", room=8)
    target.planner.drafters.by_address["pod"].link.prefill_s = 0.1
    target.planner._interference.pays = False
    assert target.decodes() == "interference"
    assert target.stats.counters["fallbacks", "interference"] == 20


def test_only_a_target_that_has_requests_is_called_too_busy(target):
    target.meets("pod", room=8)
    target.planner.cost = CostModel(profile([1, 2], [0.2, 0.4]))
    assert (target.decodes(), target.limit()) == ("price", "not_worth_it")


def test_every_reason_for_going_without_drafts_has_a_cause_with_advice():
    seen_at_once = {"paused", "shadow", "drafter_paused"}  # as `state`, or as the drafter's limit
    for reason in set(FALLBACKS) - seen_at_once:
        assert limits.describe(limits.OF_A_FALLBACK.get(reason, reason)), reason


def test_drafters_that_have_gone_leave_their_labels_to_new_ones(target):
    for number in range(2 * MAX_PEER_LABELS):
        target.meets(f"pod-{number}", room=8)
        target.hears(Gone(Peer(f"pod-{number}")))
    target.meets("latest", room=8)
    assert {key[1] for key in target.stats.gauges if key[0] == "drafter_up"} == {"latest"}


def test_a_scrape_misses_no_series_when_another_drafter_goes(monkeypatch, tmp_path):
    def scraped(name):
        families = MultiProcessCollector(None, tmp_path).collect()
        samples = [s for family in families for s in family.samples if s.name == name]
        return {tuple(sample.labels.values()): sample.value for sample in samples}

    enabled, stats = types.SimpleNamespace(enable_metrics=True), Stats()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr(telemetry, "get_observability", lambda: enabled)
    reporter = telemetry.Telemetry(stats, OPTIONS, leader=True)
    stats.gauges |= {("drafter_up", "stays"): 1, ("drafter_up", "goes"): 1}
    stats.count("errors")
    reporter.export(0.0, OPTIONS, "")
    reporter.forget_peer("goes")
    assert scraped("sglang_spec_drafter_up")["stays",] == 1
    stats.count("errors")
    reporter.export(1.0, OPTIONS, "")
    assert scraped("sglang_spec_drafter_up") == {("stays",): 1}
    assert scraped("sglang_spec_errors_total") == {(): 2}
    assert scraped("sglang_spec_interference") == {(): 0}  # though nothing has set it


@pytest.mark.parametrize(
    ("tokens", "top_p", "exclusion"),
    [
        ([5, 7], 0.9, None),
        ([5, -1, 7], 0.9, "undescribable"),
        ([5, 7], float("nan"), "undescribable"),
    ],
)
def test_a_request_that_no_message_could_hold_decodes_plainly(tokens, top_p, exclusion):
    params = {"top_k": 2**40, "temperature": 0.7, "top_p": top_p, "min_p": 0.0, "sampling_seed": 1}
    absent = "lora_id multimodal_inputs input_embeds custom_logit_processor grammar extra_key"
    req = types.SimpleNamespace(
        origin_input_ids=tokens,
        output_ids=[],
        sampling_params=types.SimpleNamespace(**params, max_new_tokens=8, custom_params=None),
        return_routed_experts=False,
        **dict.fromkeys(absent.split()),
    )
    assert requests.describe(req, b"secret", "always").exclusion == exclusion


def test_an_error_of_ours_costs_only_the_drafts_and_cannot_flood_the_log(caplog):
    stats, forgotten = Stats(), []
    for _ in range(100):
        with guard.survived(stats, lambda: forgotten.append(True)):
            raise IndexError
    assert stats.counters["errors",] == len(forgotten) == 100
    assert len(caplog.records) == guard.LOGGED_ERRORS
