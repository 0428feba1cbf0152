"""Renders the chart, and does for a pod what a kubelet would, short of starting it."""

import argparse
import base64
import dataclasses
import re
import sys
from unittest import mock

import yaml

from sglang_spec.config.options import add_flags, read_options

from .tools import CHART, run

TARGET = {"name": "chat", "model": "large/model"}
DRAFTER = {"name": "small", "model": "small/model"}
PAIR = {"targets": [TARGET], "drafters": [DRAFTER]}
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


def learning(**training):
    """A pair whose drafter learns from its target."""
    entry = {"target": "chat", "logsClaim": "logs"} | training
    adapters = {"claim": "adapters", "training": [entry]}
    return {"targets": [dict(TARGET)], "drafters": [DRAFTER | {"adapters": adapters}]}


class Manifests:
    def __init__(self, objects):
        self.objects = [item for item in objects if item]

    def all(self, kind):
        return {o["metadata"]["name"]: o for o in self.objects if o["kind"] == kind}

    def pods(self):
        """Bare ones, and those of controllers. A LeaderWorkerSet's second is `<server>-worker`."""
        pods = {name: d["spec"]["template"] for name, d in self.all("Deployment").items()}
        for name, item in self.all("LeaderWorkerSet").items():
            group, server = item["spec"]["leaderWorkerTemplate"], name.removesuffix("-nodes")
            pods |= {server: group["leaderTemplate"], f"{server}-worker": group["workerTemplate"]}
        for name, item in self.all("CronJob").items():
            pods[name] = item["spec"]["jobTemplate"]["spec"]["template"]
        return pods | self.all("Pod")

    def pod(self, name):
        return self.pods()[name]

    def selected(self, selector):
        return {name for name, pod in self.pods().items() if selects(selector, pod)}

    def secret(self, name):
        data = self.all("Secret")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


def template(values, release="r", fails=False):
    arguments = ("template", release, CHART, "--namespace=ml", "--values=-")
    return run("helm", *arguments, stdin=yaml.safe_dump(values), fails=fails)


def render(values):
    return Manifests(yaml.safe_load_all(template(values)))


def values_of(example):
    """With the certificate that an external drafter's owner would give."""
    values = yaml.safe_load(example.read_text())
    for drafter in values.get("externalDrafters", []):
        drafter["ca"] = render(PAIR).secret("r-authority")["ca.crt"]
    return values


def admitted(manifests, server, port):
    """The release's pods that may reach this port of the server, or `anyone`."""
    (policy,) = (
        policy["spec"]
        for policy in manifests.all("NetworkPolicy").values()
        if selects(policy["spec"]["podSelector"]["matchLabels"], manifests.pod(server))
    )
    rules = [
        rule for rule in policy["ingress"] if {"port": port} in rule.get("ports", [{"port": port}])
    ]
    if any(not rule.get("from") for rule in rules):
        return "anyone"
    peers = [
        p["podSelector"]["matchLabels"] for r in rules for p in r["from"] if "podSelector" in p
    ]
    return {pod for peer in peers for pod in manifests.selected(peer)}


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


@dataclasses.dataclass
class Container:
    argv: list
    env: dict

    def options(self):
        return options_of(self.server_argv())

    def server_argv(self):
        """A drafter that learns has a script in front of SGLang, which this runs."""
        if "-c" not in self.argv[:4]:
            return self.argv
        script, *words = self.argv[self.argv.index("-c") + 1 :]
        with mock.patch.object(sys, "argv", ["-c", *words]), mock.patch("os.execv") as execv:
            exec(script, {})
        return ["python3", *execv.call_args.args[1][1:]]


def options_of(argv):
    """Raises ConfigError where a launch would."""
    assert argv[:3] == ["python3", "-m", "sglang.launch_server"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--speculative-algorithm")
    parser.add_argument("--admin-api-key")
    add_flags(parser)
    args, others = parser.parse_known_args(argv[3:])
    assert not [word for word in others if word.startswith("--spectre")]
    return read_options(args)


def prepare(manifests, name, root, place=0, **injected):
    """Mounts the pod's volumes under `root`, and gives its command and variables to match."""
    spec = manifests.pod(name)["spec"]
    container = spec["containers"][place]
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}
    for path, volume in mounts.items():
        folder = root / path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in _files(manifests, volume).items():
            (folder / file).write_text(text)

    def moved(text):
        if text.startswith('{"'):  # a script's plan
            return text.replace('":"/', f'":"{root}/')
        flag, equals, path = text.rpartition("=")
        mounted = any(f"{path}/".startswith(f"{mount}/") for mount in mounts)
        return f"{flag}{equals}{root}{path}" if mounted else text

    env = injected
    for variable in container.get("env", []):
        if key := variable.get("valueFrom", {}).get("secretKeyRef"):
            env[variable["name"]] = manifests.secret(key["name"])[key["key"]]
        else:
            env[variable["name"]] = moved(variable["value"])

    def expanded(word):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", word)

    words = [*container["command"], *container.get("args", [])]
    return Container([expanded(moved(word)) for word in words], env)


def _files(manifests, volume):
    sources = [source["secret"] for source in volume.get("projected", {}).get("sources", [])]
    return {i["path"]: manifests.secret(s["name"])[i["key"]] for s in sources for i in s["items"]}
