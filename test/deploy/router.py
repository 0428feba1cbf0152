"""Runs the chart's router as a local process."""

import contextlib
import importlib.metadata
import os
import sys

from sglang_spec.cli.servers import HOST, free_port

from .manifests import prepare
from .tools import call, daemon


@contextlib.contextmanager
def running(manifests, folder, *, kubeconfig=None, workers=()):
    """Gives its URL once it is ready. With no cluster to watch, it is told its `workers`."""
    container, port = prepare(manifests, "r-router", folder), free_port()
    args = [word.replace("0.0.0.0", HOST) for word in container.argv[1:]]
    args += [f"--port={port}", f"--prometheus-port={free_port()}"]
    if workers:
        args.remove("--service-discovery")
        args += ["--worker-urls", *workers]
    env = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    env |= container.env | {"KUBECONFIG": kubeconfig or os.devnull}
    (spec,) = manifests.pod("r-router")["spec"]["containers"]
    assert spec["image"].endswith(f":{importlib.metadata.version('smg')}")
    url = f"http://{HOST}:{port}"

    def passes(probe):
        with contextlib.suppress(OSError):
            return call(url + spec[probe]["httpGet"]["path"])[0] == 200

    with daemon(sys.executable, *args, folder=folder, env=env) as router:
        router.until(lambda: passes("livenessProbe") and passes("readinessProbe"), timeout_s=120)
        yield url
