"""The chart installs and upgrades on a real kube-apiserver. There is no kubelet, so no pod runs."""

import contextlib
import json
import os
import secrets
import socket
import ssl

import httpx
import pytest
import trustme

from tests.helm.chart import CHART, CPU, EVERYTHING, ROLES, helm, pods, render
from tests.support.programs import require
from tests.support.servers import Process, wait_until

ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
NUMBER = {"type": "integer"}
TEXT = {"type": "string"}
AMOUNT = {"x-kubernetes-int-or-string": True}


def fields(**properties):
    return {"type": "object", "properties": properties}


def custom_resource(group, kind, schema, **version):
    """Return a CustomResourceDefinition with one version, v1."""
    plural = f"{kind.lower()}s"
    version |= {"name": "v1", "served": True, "storage": True}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


SERVICE_MONITORS = custom_resource("monitoring.coreos.com", "ServiceMonitor", ANY_OBJECT)
# This stands in for the real definition, and has only the fields that the chart may set.
LEADER_WORKER_SETS = custom_resource(
    "leaderworkerset.x-k8s.io",
    "LeaderWorkerSet",
    fields(
        spec=fields(
            replicas=NUMBER | {"default": 1},
            startupPolicy=TEXT,
            rolloutStrategy=fields(
                type=TEXT, rollingUpdateConfiguration=fields(maxSurge=AMOUNT, maxUnavailable=AMOUNT)
            ),
            leaderWorkerTemplate=fields(size=NUMBER, restartPolicy=TEXT, workerTemplate=ANY_OBJECT),
        ),
        status=fields(replicas=NUMBER),
    ),
    subresources={
        "scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    },
)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


class Cluster:
    """Access to the test's API server, through helm and over HTTP."""

    def __init__(self, folder, url, token, authority):
        kubeconfig = {
            "clusters": [
                {"name": "test", "cluster": {"server": url, "certificate-authority": authority}}
            ],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        # Nothing in the developer's environment may point helm at another cluster.
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "KUBECONFIG": folder / "kubeconfig",
        }
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            trust_env=False,
            timeout=30,
        )

    def helm(self, *args, **values):
        return helm(*args, values=values, env=self._env)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text

    def answers(self, path):
        """Return whether a GET succeeds, or None while the server cannot be reached."""
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).is_success


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("helm", "kube-apiserver", "etcd")
    folder = tmp_path_factory.mktemp("cluster")
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    client_port, peer_port, port = free_ports(3)
    store = f"http://127.0.0.1:{client_port}"
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    ]
    apiserver = [
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # No controller makes the default one.
        "--token-auth-file=tokens",
        "--tls-cert-file=pem",
        "--tls-private-key-file=pem",
        "--service-account-issuer=test",
        "--service-account-key-file=pem",
        "--service-account-signing-key-file=pem",
    ]
    cluster = Cluster(
        folder, url=f"https://127.0.0.1:{port}", token=token, authority=str(folder / "ca")
    )
    with (
        Process(*etcd, command=["etcd"], cwd=folder),
        Process(*apiserver, command=["kube-apiserver"], cwd=folder) as server,
        contextlib.closing(cluster.http),
    ):
        wait_until(lambda: server.popen.poll() is not None or cluster.answers("/readyz"), pause=0.2)
        assert server.popen.poll() is None, server.log
        yield cluster


def test_install_upgrade_and_uninstall(cluster):
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    cluster.post(crds, SERVICE_MONITORS)
    cluster.post(crds, LEADER_WORKER_SETS)
    groups = "/apis/leaderworkerset.x-k8s.io/v1/namespaces/default/leaderworkersets"
    deployments = "/apis/apps/v1/namespaces/default/deployments"
    secret = "/api/v1/namespaces/default/secrets/llm-splitserve-token"

    def replicas():
        paths = [f"{deployments}/llm-splitserve-{role}" for role in ROLES]
        return [cluster.get(path)["spec"]["replicas"] for path in paths]

    notes = cluster.helm("install", "llm", CHART, "--set", "model=a/model")
    assert "workers.rdma is not set" in notes
    token = cluster.get(secret)["data"]["token"]
    installed = cluster.get(deployments)["items"]
    assert replicas() == [2, 1, 1]

    scaled = {"prefill": {"replicas": 0}, "decode": {"replicas": 3}}
    notes = cluster.helm("upgrade", "llm", CHART, "--reuse-values", **scaled)
    assert "workers.rdma is not set" not in notes
    assert replicas() == [2, 0, 3]
    for before, after in zip(installed, cluster.get(deployments)["items"], strict=True):
        assert before["spec"]["template"] == after["spec"]["template"], "scaling restarts pods"

    wait_until(lambda: cluster.answers("/apis/monitoring.coreos.com/v1/servicemonitors"))
    wait_until(lambda: cluster.answers(groups))
    cluster.helm("upgrade", "llm", CHART, *EVERYTHING, model="a/model")
    assert not cluster.answers(f"{deployments}/llm-splitserve-prefill")
    workers = f"{groups}/llm-splitserve-prefill-group", f"{deployments}/llm-splitserve-decode"
    for path in workers:
        cluster.http.patch(  # An autoscaler does this, and the next upgrade must not undo it.
            f"{path}/scale",
            json={"spec": {"replicas": 4}},
            headers={"Content-Type": "application/merge-patch+json"},
        ).raise_for_status()
    cluster.helm("upgrade", "llm", CHART, *EVERYTHING, *CPU, model="a/model")
    assert [cluster.get(path)["spec"]["replicas"] for path in workers] == [4, 4]
    assert cluster.get(secret)["data"]["token"] == token

    cluster.helm("uninstall", "llm")
    assert not cluster.get(deployments)["items"] + cluster.get(groups)["items"]


def test_releases_with_the_longest_names_have_their_own_tokens(cluster):
    for name in ("a" * 53, "a" * 52 + "b"):
        cluster.helm("install", name, CHART, "-n", "long", "--create-namespace", *CPU, model="m")
    listed = cluster.get("/api/v1/namespaces/long/secrets?fieldSelector=type=Opaque")["items"]
    assert len({secret["data"]["token"] for secret in listed}) == 2


def test_the_restricted_security_profile_admits_every_pod(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.post("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    objects = render(
        "--namespace=strict",
        secrets={"apiKey": "api", "gatewayTls": "front"},
        tieredCache={"enabled": True, "storage": {"urlSecret": "valkey"}},
        decode={"parallel": {"tp": 4, "nodes": 2}},
    )
    for name, pod in pods(objects).items():
        body = {"metadata": {"name": name}, "spec": pod["spec"]}
        cluster.post("/api/v1/namespaces/strict/pods?fieldValidation=Strict", body)
