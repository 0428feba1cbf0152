"""Renders the chart, and does for a pod what a kubelet would, short of starting it."""

import argparse
import base64
import dataclasses
import re

import yaml

from sglang_spec.config.options import add_flags, read_options

from .tools import CHART, run

TARGET = {"name": "chat", "model": "large/model"}
DRAFTER = {"name": "small", "model": "small/model"}
PAIR = {"targets": [TARGET], "drafters": [DRAFTER]}
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


class Manifests:
    def __init__(self, objects):
        self.objects = [item for item in objects if item]

    def all(self, kind):
        return {o["metadata"]["name"]: o for o in self.objects if o["kind"] == kind}

    def pods(self):
        """Bare ones, and those of Deployments. A LeaderWorkerSet's second is `<server>-worker`."""
        pods = {name: d["spec"]["template"] for name, d in self.all("Deployment").items()}
        for name, item in self.all("LeaderWorkerSet").items():
            group, server = item["spec"]["leaderWorkerTemplate"], name.removesuffix("-nodes")
            pods |= {server: group["leaderTemplate"], f"{server}-worker": group["workerTemplate"]}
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


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


@dataclasses.dataclass
class Container:
    argv: list
    env: dict

    def options(self):
        return options_of(self.argv)


def options_of(argv):
    """Raises ConfigError where a launch would."""
    assert argv[:3] == ["python3", "-m", "sglang.launch_server"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--speculative-algorithm")
    add_flags(parser)
    args, others = parser.parse_known_args(argv[3:])
    assert not [word for word in others if word.startswith("--spectre")]
    return read_options(args)


def prepare(manifests, name, root, **injected):
    """Mounts the pod's volumes under `root`, and gives its command and variables to match."""
    spec = manifests.pod(name)["spec"]
    (container,) = spec["containers"]
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}
    for path, volume in mounts.items():
        folder = root / path.lstrip("/")
        folder.mkdir(parents=True)
        for file, text in _files(manifests, volume).items():
            (folder / file).write_text(text)

    def moved(text):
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
