"""The commands, environments and probes of the rendered containers work with the real program."""

import contextlib
import json
import re
import shutil
import ssl

import httpx
import pytest
import trustme

from tests.helm.chart import CHART, CPU, ROLES, pod, render
from tests.helm.kubelet import Kubelet
from tests.support.adapters import save_adapter
from tests.support.servers import wait_until

AUTHORITY = trustme.CA()
PODS = *ROLES, "decode-1"


pytestmark = pytest.mark.thorough


def tls_secret(name):
    issued = AUTHORITY.issue_cert(name)
    files = {
        "tls.crt": issued.cert_chain_pems[0],
        "tls.key": issued.private_key_pem,
        "ca.crt": AUTHORITY.cert_pem,
    }
    return {key: blob.bytes().decode() for key, blob in files.items()}


SECRETS = {
    "hub": {"token": "hub-token"},
    "api": {"token": "api-key"},
    "admin": {"token": "admin-key"},
    "front": tls_secret("llm.example"),
    "inner": tls_secret("splitserve"),
}


@pytest.fixture(scope="module")
def objects():
    return render(
        *CPU,
        model="/models/tiny",
        modelCache={"volume": {"persistentVolumeClaim": {"claimName": "claim"}}},
        secrets={
            "hubToken": "hub",
            "apiKey": "api",
            "adminApiKey": "admin",
            "gatewayTls": "front",
            "clusterTls": "inner",
        },
        lora={"enabled": True, "adapters": {"tuned": "/models/adapter"}},
        tieredCache={
            "enabled": True,
            "hostGB": 0.01,
            "storage": {"volume": {"persistentVolumeClaim": {"claimName": "pages"}}},
        },
        placement="static",
        decode={"parallel": {"tp": 2, "nodes": 2}},
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("node")


@pytest.fixture(scope="module")
def kubelet(objects, tiny, folder):
    shutil.copytree(tiny, folder / "claim" / "tiny")
    save_adapter(tiny, folder / "claim" / "adapter", seed=0, r=2, target_modules=["q_proj"])
    return Kubelet(objects, folder, SECRETS)


@pytest.fixture(scope="module", autouse=True)
def processes(kubelet):
    """The process of every pod, by name, once all are ready and the gateway sees prefill."""
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(kubelet.start(name)) for name in PODS}

        def all_pass(probe):
            for process in running.values():
                assert process.popen.poll() is None, process.log
            return all(kubelet.passes(name, probe) for name in PODS)

        wait_until(lambda: all_pass("startupProbe"), seconds=240, pause=0.5)
        wait_until(lambda: all_pass("readinessProbe"), pause=0.2)
        assert all_pass("livenessProbe")
        prefill_is_up = r'splitserve_workers\{(?=.*"prefill")(?=.*"up").*\} 1'
        wait_until(lambda: re.search(prefill_is_up, metrics(kubelet, "gateway")), pause=0.2)
        yield running


def metrics(kubelet, role):
    return httpx.get(kubelet.url(role, "probe") + "/metrics", trust_env=False).text


def exported(kubelet, *roles):
    """Return the names of the metrics that these roles export."""
    text = "".join(metrics(kubelet, role) for role in roles)
    return set(re.findall(r"^splitserve_\w+", text, re.MULTILINE))


def get(kubelet, path, key):
    """Send a GET to the gateway, over TLS and with this API key."""
    tls = ssl.create_default_context(cadata=SECRETS["front"]["ca.crt"])
    tls.check_hostname = False
    url = kubelet.url("gateway", "http").replace("http", "https") + path
    return httpx.get(url, headers={"Authorization": f"Bearer {key}"}, verify=tls, trust_env=False)


def helm_test(kubelet):
    """Run the pod of `helm test`, and return its exit status and its log."""
    with kubelet.start("test") as test:
        return test.popen.wait(60), test.log


def test_the_test_pod_gets_a_completion_through_both_workers(kubelet):
    status, log = helm_test(kubelet)
    assert status == 0, log
    assert json.loads(log)["trace"]["transferred"] > 0


@pytest.mark.parametrize(
    ("path", "refused", "accepted"),
    [
        ("/v1/models", "wrong", "api-key"),
        ("/model_info", "wrong", "api-key"),
        ("/server_info", "api-key", "admin-key"),
    ],
)
def test_the_secrets_reach_the_gateway(kubelet, path, refused, accepted):
    assert get(kubelet, path, refused).is_client_error
    assert get(kubelet, path, accepted).is_success


def test_workers_read_the_adapter_and_write_to_the_page_volume(kubelet, folder):
    models = get(kubelet, "/v1/models", "api-key").json()["data"]
    assert "tuned" in [model["id"] for model in models]
    assert any((folder / "pages").rglob("*.page"))


def test_the_dashboards_metrics_are_exported(kubelet):
    named = re.findall(r"splitserve_\w+", (CHART / "dashboards" / "splitserve.json").read_text())
    assert named
    assert set(named) <= exported(kubelet, *ROLES)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_exports_the_metric_that_scales_it(kubelet, role):
    scaler = render("--set", f"{role}.autoscaling.enabled=true")["HorizontalPodAutoscaler", role]
    (metric,) = scaler["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] in exported(kubelet, role)


def test_scaling_each_role_to_zero(objects, kubelet, processes):
    """Each role exits cleanly and the rest carry on. This ends the processes, so it comes last."""

    def stop(role):
        processes[role].popen.terminate()
        grace = pod(objects, role)["spec"]["terminationGracePeriodSeconds"]
        assert processes[role].popen.wait(grace) == 0, processes[role].log

    stop("prefill")
    processes["decode-1"].popen.terminate()  # It keeps running until its leader exits.
    status, log = helm_test(kubelet)
    assert status == 0, log

    stop("decode")
    assert processes["decode-1"].popen.wait(10) == 0, processes["decode-1"].log
    wait_until(lambda: not kubelet.passes("gateway", "readinessProbe"), seconds=10)
    assert kubelet.passes("gateway", "livenessProbe")

    stop("gateway")
    status, log = helm_test(kubelet)
    assert status == 1
    assert "did not answer" in log
