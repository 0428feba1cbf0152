"""Runs the containers of the chart's router as local processes."""

import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path

from sglang_spec.cli.servers import HOST, free_port

from .manifests import prepare
from .tools import call, daemon, find


@contextlib.contextmanager
def running(manifests, folder, *, kubeconfig=None, workers=()):
    """Gives its URL once it is ready. With no cluster to watch, it is told its `workers`."""
    container, port = prepare(manifests, "r-router", folder), free_port()
    args = [word.replace("0.0.0.0", HOST) for word in container.argv[1:]]
    assert {f"--host={HOST}", "--port=29001"} <= set(container.argv)
    args += [f"--port={(local := free_port())}", f"--prometheus-port={free_port()}"]
    if workers:
        args.remove("--service-discovery")
        args += ["--worker-urls", *workers]
    env = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    env |= container.env | {"KUBECONFIG": kubeconfig or os.devnull}
    spec, front = manifests.pod("r-router")["spec"]["containers"]
    headers, (public,) = prepare(manifests, "r-router", folder, 1), front["ports"]
    config = headers.env["CONFIG"].replace(f"0.0.0.0:{public['containerPort']};", f"{HOST}:{port};")
    # As one process, since it ends by being killed. Only root heeds `user`, and needs it.
    config = "master_process off; user root;" + config.replace(":29001;", f":{local};")
    path = f"{Path(find('nginx')).parent}:{os.defpath}"
    front_env = headers.env | {"CONFIG": config, "PATH": path}
    assert spec["image"].endswith(f":{importlib.metadata.version('smg')}")
    url = f"http://{HOST}:{port}"

    def passes(probe):
        assert spec[probe]["httpGet"]["port"] == public["containerPort"]
        with contextlib.suppress(OSError):
            return call(url + spec[probe]["httpGet"]["path"])[0] == 200

    with (
        daemon(sys.executable, *args, folder=folder, env=env) as router,
        daemon(*headers.argv, folder=folder, env=front_env),
    ):
        router.until(lambda: passes("livenessProbe") and passes("readinessProbe"), timeout_s=120)
        yield url
