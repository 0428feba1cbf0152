"""The PromQL that an autoscaler would send, for the server `job` in the namespace `ml`."""

import functools

import yaml

from .manifests import PAIR, render
from .tools import DEPLOY

KEDA = {"enabled": True, "keda": {"prometheusUrl": "http://prometheus:9090"}}


@functools.cache
def of_keda(job):
    scaler = render(PAIR | {"defaults": {"autoscaling": KEDA}}).all("ScaledObject")[job]
    return [trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]]


@functools.cache
def of_adapter(job):
    """As prometheus-adapter fills in its rules, for pods whose names start with the server's."""
    manifests = render(PAIR | {"defaults": {"autoscaling": {"enabled": True}}})
    metrics = manifests.all("HorizontalPodAutoscaler")[job]["spec"]["metrics"]
    rules = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    queries = {rule["name"]["as"]: rule["metricsQuery"] for rule in rules}
    return [
        queries[metric["pods"]["metric"]["name"]]
        .replace("<<.GroupBy>>", "pod")
        .replace("<<.LabelMatchers>>", f'namespace="ml", pod=~"{job}.*"')
        for metric in metrics
    ]
