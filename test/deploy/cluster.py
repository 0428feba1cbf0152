"""A real Kubernetes API server on etcd. It has no nodes and no controllers, so no pod ever runs."""

import contextlib
import json
import os
import secrets
import ssl
import urllib.request
from pathlib import Path

import yaml

from sglang_spec.cli.servers import HOST, free_port

from .manifests import Manifests
from .tools import daemon, find, run

KINDS = (
    "deployments,services,secrets,configmaps,networkpolicies,poddisruptionbudgets,"
    "horizontalpodautoscalers,persistentvolumeclaims,servicemonitors,prometheusrules,"
    "leaderworkersets,scaledobjects,roles,rolebindings,cronjobs"
)
CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class Cluster:
    def __init__(self, folder):
        self._env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *args, **options):
        return run("kubectl", *args, env=self._env, **options)

    def helm(self, *args, **options):
        return run("helm", *args, env=self._env, **options)

    def shell(self, script, folder):
        path = [*(str(Path(find(name)).parent) for name in ("helm", "kubectl")), os.environ["PATH"]]
        return run("sh", "-ec", script, env=self._env | {"PATH": ":".join(path)}, cwd=folder)

    def create(self, *objects, namespace="default", fails=False):
        text = yaml.safe_dump_all(objects)
        return self.kubectl("create", "-n", namespace, "-f", "-", stdin=text, fails=fails)

    def add_namespace(self, name):
        """It admits only pods that meet the `restricted` standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
            namespace=name,
        )
        return name

    def kubeconfig_of(self, account, namespace, path):
        """Writes one that has only the rights of this service account."""
        config = yaml.safe_load(Path(self._env["KUBECONFIG"]).read_text())
        token = self.kubectl("create", "token", account, "-n", namespace).strip()
        config["users"][0]["user"]["token"] = token
        path.write_text(yaml.safe_dump(config))
        return str(path)

    def contents(self, namespace):
        """Without Helm's own records."""
        found = self.kubectl("get", KINDS, "-n", namespace, "-l", "owner!=helm", "-o", "json")
        return Manifests(json.loads(found)["items"])


@contextlib.contextmanager
def running(folder):
    client, peer, url = (f"{s}://{HOST}:{free_port()}" for s in ("http", "http", "https"))
    token, key, cert = secrets.token_hex(), folder / "key.pem", folder / "cert.pem"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "basicConstraints=critical,CA:FALSE"),  # or the router's TLS refuses it
        *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", cert),
    )
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": str(cert)}}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    (folder / "kubeconfig").chmod(0o600)
    etcd = (
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    )
    api = (
        f"--etcd-servers={client}",
        f"--bind-address={HOST}",
        f"--advertise-address={HOST}",
        "--authorization-mode=RBAC",
        "--endpoint-reconciler-type=none",
        f"--secure-port={url.rpartition(':')[2]}",
        f"--tls-cert-file={cert}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        f"--service-account-issuer={url}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.96.0.0/24",
    )

    def is_ready():
        request = urllib.request.Request(
            f"{url}/readyz", None, {"Authorization": f"Bearer {token}"}
        )
        context = ssl.create_default_context(cafile=cert)
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(request, None, 5, context=context),
        ):
            return True

    with daemon("etcd", *etcd, folder=folder), daemon("kube-apiserver", *api, folder=folder) as up:
        up.until(is_ready)
        cluster = Cluster(folder)
        cluster.create(*map(_definition, CUSTOM_KINDS))
        up.until(lambda: set(CUSTOM_KINDS) <= set(cluster.kubectl("api-resources").split()))
        yield cluster


def _definition(kind):
    """Stands in for the definition that its controller brings, and checks no field."""
    plural, (group, version) = f"{kind.lower()}s", CUSTOM_KINDS[kind].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
