"""The dashboards and the alerts, without a server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sglang_spec.config.metrics import FALLBACKS, METRICS

from . import autoscalers, boards
from .tools import CHART, ROOT, run

ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
CASES = Path(__file__).with_name("alert_cases.yaml")
VARIABLES = {"namespace": ".*", "job": ".*", "instance": ".*"}
VARIABLES |= {"__rate_interval": "1m", "__range": "10m"}


def check_against_declarations(query, roles):
    """A misspelt name or label value is no error in PromQL: it only matches nothing."""
    declared = {m.exposed_name: m for m in METRICS if m.role in (None, *roles)}
    for name, matchers in re.findall(r"(sglang_spec_\w+)(?:\{(.*?)\})?", query):
        for label, values in re.findall(r'(\w+)(?:=~|!=|=)"(.*?)"', matchers):
            if label not in ("namespace", "job", "instance"):
                # A label that names peers may have any value, so it is only tested for having none.
                assert set(values.split("|")) <= set(declared[name].labels[label] or [""]), query
        assert name in declared, query


def test_the_committed_dashboards_are_current(tmp_path):
    subprocess.run([sys.executable, "-m", "deploy.dashboards", tmp_path], cwd=ROOT, check=True)
    built, committed = (
        {f.name: f.read_text() for f in d.iterdir()} for d in (tmp_path, boards.FOLDER)
    )
    assert built == committed, "run `python -m deploy.dashboards`"


@pytest.mark.parametrize("name", boards.ROLES)
def test_panels_ask_valid_promql_about_their_own_roles_metrics(name, tmp_path):
    queries = [boards.fill(query, VARIABLES) for _, query in boards.queries(boards.load(name))]
    for query in queries:
        check_against_declarations(query, [boards.ROLES[name]])
    rules = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]})
    )
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def check_panels(name, inputs, expected, folder):
    """`expected` has, for the first query of each panel, its values by their labels."""
    queries = dict(boards.queries(boards.load(name)))
    cases = [
        {
            "expr": boards.fill(queries[f"{title} [A]"], VARIABLES),
            "eval_time": "10m",
            "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
        }
        for title, samples in expected.items()
    ]
    series = [{"series": f"sglang_spec_{s}", "values": values} for s, values in inputs.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (folder / "cases.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    run("promtool", "test", "rules", folder / "cases.yaml")


def test_shadows_result_is_added_up_over_the_time_range_the_targets_and_a_restart(tmp_path):
    inputs = {
        'shadow_seconds_total{instance="a", decoding="plain"}': "500+30x10",
        'shadow_seconds_total{instance="a", decoding="speculative"}': "499+10x10",
        'shadow_seconds_total{instance="b", decoding="plain"}': "0+20x5 20+20x4",
        'shadow_seconds_total{instance="b", decoding="speculative"}': "0+15x5 15+15x4",
        'shadow_tokens_total{instance="a", source="remote"}': "70+8x10",
        'shadow_tokens_total{instance="b", source="remote"}': "0+2x5 2+2x4",
        'shadow_tokens_total{instance="a", source="none"}': "0+4x10",
        'shadow_tokens_total{instance="a", source="memory"}': "9x10",
    }
    tokens = {'{source="remote"}': 100, '{source="none"}': 40}
    expected = {
        "Decoding in shadow": {"{}": 500},
        "Time that drafts would have saved": {"{}": 250},
        "Speedup that drafts would have given": {"{}": 2},
        "Tokens in shadow, by the source that foresaw them": tokens,
    }
    check_panels("target", inputs, expected, tmp_path)
    check_panels("target", dict.fromkeys(inputs, "7x10"), {t: {} for t in expected}, tmp_path)


@pytest.mark.parametrize(("addresses", "shown"), [(0, 1), (1, 0)])
def test_a_target_counts_as_having_no_drafter_only_if_it_wants_one(addresses, shown, tmp_path):
    inputs = {
        'drafter_up{instance="a", drafter="d"}': "1x10",
        'drafter_addresses{instance="a"}': "1x10",
        'drafter_addresses{instance="b"}': f"{addresses}x10",
    }
    check_panels("target", inputs, {"Drafters up": {"{}": shown}}, tmp_path)


@pytest.mark.parametrize("name", boards.ROLES)
def test_a_peers_version_is_not_taken_for_the_servers_own(name, tmp_path):
    inputs = {
        'build_info{instance="a", version="2"}': "1x10",
        'build_info{instance="a", version="1", peer="p"}': "1x10",
    }
    check_panels(name, inputs, {"Versions of sglang-spec": {'{version="2"}': 1}}, tmp_path)


def test_the_runbook_names_every_reason_for_a_round_without_drafts():
    page = (ROOT / "docs/monitoring.md").read_text()
    section = page.partition("### Why did requests get no drafts?")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(FALLBACKS)


def test_autoscalers_count_each_request_once_under_either_spelling(tmp_path):
    def series(name, pod, value, **labels):
        labels |= {"namespace": "ml", "job": pod[:-2], "pod": pod, "instance": pod}
        matchers = ", ".join(f'{label}="{text}"' for label, text in labels.items())
        return {"series": f"{name}{{{matchers}}}", "values": str(value)}

    colon, underscore = "sglang:num_running_reqs", "sglang_num_running_reqs"
    inputs = [
        *(series(colon, "r-small-a", 3, tp_rank=rank) for rank in (0, 1)),
        series(colon, "r-small-a", 2, tp_rank=0, priority=7),
        *(series(underscore, "r-small-b", 10, dp_rank=rank) for rank in (0, 1)),
        series(colon, "r-chat-a", 100),
        series("sglang_spec_drafter_requests", "r-small-a", 40, state="idle"),
        series("sglang_spec_drafter_requests", "r-small-a", 5, state="drafting"),
    ]
    queries = [*autoscalers.of_keda("r-small"), *autoscalers.of_adapter("r-small")]
    a, b = '{pod="r-small-a"}', '{pod="r-small-b"}'
    expected = [{"{}": 23}, {"{}": 45}, {a: 3, b: 20}, {a: 45}]
    cases = [
        {"expr": query, "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()]}
        for query, samples in zip(queries, expected, strict=True)
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_alerts_ask_about_declared_metrics():
    for alert in ALERTS:
        check_against_declarations(alert["expr"], boards.ROLES.values())


def test_alerts_fire_when_they_should_and_only_then():
    run("promtool", "test", "rules", CASES)


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_an_alert_has_cases_on_both_sides_and_a_runbook_entry(alert):
    name, tests = alert["alert"], yaml.safe_load(CASES.read_text())["tests"]
    cases = [case for test in tests for case in test.get("alert_rule_test", ())]
    assert {bool(c["exp_alerts"]) for c in cases if c["alertname"] == name} == {True, False}
    assert alert["annotations"]["runbook_url"] == f"docs/monitoring.md#{name.lower()}"
    assert f"\n### {name}\n" in (ROOT / "docs/monitoring.md").read_text()
