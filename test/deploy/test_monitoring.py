"""The dashboards and the alerts, without a server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sglang_spec.config.metrics import METRICS

from . import autoscalers, boards
from .tools import CHART, ROOT, run

ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
CASES = Path(__file__).with_name("alert_cases.yaml")


def check_against_declarations(query, roles):
    """A misspelt name or label value is no error in PromQL: it only matches nothing."""
    declared = {m.exposed_name: m for m in METRICS if m.role in (None, *roles)}
    for name, matchers in re.findall(r"(sglang_spec_\w+)(?:\{(.*?)\})?", query):
        for label, values in re.findall(r'(\w+)(?:=~|!=|=)"(.*?)"', matchers):
            if label not in ("namespace", "job", "instance"):
                assert set(values.split("|")) <= set(declared[name].labels[label]), query
        assert name in declared, query


def test_the_committed_dashboards_are_current(tmp_path):
    subprocess.run([sys.executable, "-m", "deploy.dashboards", tmp_path], cwd=ROOT, check=True)
    built, committed = (
        {f.name: f.read_text() for f in d.iterdir()} for d in (tmp_path, boards.FOLDER)
    )
    assert built == committed, "run `python -m deploy.dashboards`"


@pytest.mark.parametrize("name", boards.ROLES)
def test_panels_ask_valid_promql_about_their_own_roles_metrics(name, tmp_path):
    variables = {"namespace": ".*", "job": ".*", "instance": ".*", "__rate_interval": "1m"}
    queries = [boards.fill(query, variables) for _, query in boards.queries(boards.load(name))]
    for query in queries:
        check_against_declarations(query, [boards.ROLES[name]])
    rules = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]})
    )
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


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
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {bool(c["exp_alerts"]) for c in cases if c["alertname"] == name} == {True, False}
    assert alert["annotations"]["runbook_url"] == f"docs/monitoring.md#{name.lower()}"
    assert f"\n### {name}\n" in (ROOT / "docs/monitoring.md").read_text()
