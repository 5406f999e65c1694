"""What the templates decide. test_api_server.py shows that the results are valid."""

import json

import pytest
import yaml

from splitserve.cli.flags import build_parser
from splitserve.version import VERSION
from tests.helm.chart import (
    CHART,
    CPU,
    EVERYTHING,
    ROLES,
    HelmError,
    container,
    helm,
    needs,
    pod,
    render,
    selects,
)

pytestmark = needs("helm")


def test_the_chart_passes_lint_and_runs_this_version():
    helm("lint", "--strict", CHART, "--set", "model=a/model", *EVERYTHING)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == VERSION


def test_the_image_is_built_from_every_linked_folder():
    lines = (CHART.parent / ".dockerignore").read_text().splitlines()
    links = [path for path in (CHART.parent / "splitserve").iterdir() if path.is_symlink()]
    assert links
    assert {f"!{link.resolve().name}" for link in links} <= set(lines)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "model is required"),
        ({"device": "gpu"}, "device.*cuda"),
        ({"decode": {"replica": 2}}, "decode.*replica"),
        ({"decode": {"replicas": -1}}, "decode.replicas"),
        ({"workers": {"replicas": 2}}, "workers.*replicas"),
        ({"workers": {"extraArgs": ["--threads", 2]}}, "extraArgs.*string"),
        ({"workers": {"extraArgs": ["--drain-timeout=90"]}}, "set drainSeconds"),
        ({"gateway": {"extraArgs": ["--port", "80"]}}, "gateway cannot have --port"),
        ({"decode": {"rollingUpdate": {"maxSurge": 0}}}, "maxUnavailable"),
        ({"decode": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"secrets": {"hubToken": "hf_notASecretsName"}}, "secrets.hubToken"),
        ({"ingress": {"enabled": True}}, "ingress.host is required"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)


def test_the_command_line_takes_the_gpu_and_rdma_flags():
    objects = render(*EVERYTHING)
    parsed = {role: build_parser().parse_args(container(objects, role)["args"]) for role in ROLES}
    assert parsed["prefill"].device == parsed["decode"].device == "cuda"
    assert parsed["decode"].transfer_interface == "mlx5_0:1,mlx5_1:1"


@pytest.mark.parametrize(
    ("args", "limits"),
    [
        ((), {"nvidia.com/gpu": 1}),
        (EVERYTHING, {"nvidia.com/gpu": 1, "rdma/ib": 1}),
        (("--set", r"decode.resources.limits.nvidia\.com/mig-3g=1"), {"nvidia.com/mig-3g": 1}),
        (CPU, {"cpu": 2, "memory": "6Gi"}),
    ],
)
def test_only_workers_get_devices(args, limits):
    objects = render(*args)
    assert container(objects, "decode")["resources"]["limits"] == limits
    assert "limits" not in container(objects, "gateway")["resources"]


def test_a_roles_settings_go_on_top_of_the_workers():
    def settings(value):
        return {
            "extraArgs": [f"--threads={value}"],
            "extraEnv": [{"name": "X", "value": value}],
            "nodeSelector": {"pool": value, f"has{value}": "yes"},
        }

    objects = render(workers=settings("1"), prefill=settings("2"))
    for role, values in {"gateway": [], "prefill": ["1", "2"], "decode": ["1"]}.items():
        args, env = (container(objects, role)[key] for key in ("args", "env"))
        assert [arg[-1] for arg in args if arg.startswith("--threads")] == values
        assert [each["value"] for each in env if each["name"] == "X"] == values[-1:]
    nodes = [pod(objects, role)["spec"].get("nodeSelector") for role in ROLES]
    assert nodes == [
        None,
        {"pool": "2", "has1": "yes", "has2": "yes"},
        settings("1")["nodeSelector"],
    ]


@pytest.mark.parametrize(
    ("values", "surging"),
    [
        ({"device": "cpu"}, {"gateway", "prefill", "decode"}),
        ({}, {"gateway", "decode"}),
        ({"decode": {"replicas": 2}}, {"gateway"}),
        ({"decode": {"replicas": 2, "autoscaling": {"enabled": True}}}, {"gateway", "decode"}),
        ({"decode": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}, {"gateway"}),
    ],
)
def test_an_update_needs_a_spare_gpu_only_for_a_lone_decode_worker(values, surging):
    objects = render(**values)
    for role in ROLES:
        update = objects["Deployment", role]["spec"]["strategy"]["rollingUpdate"]
        assert update == {"maxSurge": role in surging, "maxUnavailable": role not in surging}


def test_kubernetes_waits_longer_than_a_start_and_a_drain():
    objects = render(startupSeconds=7201, drainSeconds=600)
    for role in ROLES:
        main = container(objects, role)
        startup = main["startupProbe"]["periodSeconds"] * main["startupProbe"]["failureThreshold"]
        assert 7201 <= startup < objects["Deployment", role]["spec"]["progressDeadlineSeconds"]
        sleep = main["lifecycle"]["preStop"]["sleep"]["seconds"] if role == "gateway" else 0
        assert "--drain-timeout=600" in main["args"]
        assert pod(objects, role)["spec"]["terminationGracePeriodSeconds"] > sleep + 600 + 5


def test_who_may_reach_which_port():
    objects = render(*EVERYTHING)
    pods = {name: pod(objects, name) for name in (*ROLES, "test")}
    pods |= {app: {"metadata": {"labels": {"app": app}}} for app in ("client", "monitor", "other")}
    pods["another release"] = json.loads(json.dumps(pods["decode"]))
    pods["another release"]["metadata"]["labels"]["app.kubernetes.io/instance"] = "another"
    allowed = {
        (source, target, port["port"])
        for (kind, _), policy in objects.items()
        if kind == "NetworkPolicy"
        for target in ROLES
        if selects(policy["spec"]["podSelector"], pods[target])
        for rule in policy["spec"]["ingress"]
        for source in pods
        if any(selects(peer["podSelector"], pods[source]) for peer in rule["from"])
        for port in rule.get("ports", [{"port": "any"}])
    }
    workers = "prefill", "decode"
    assert allowed == {
        *((source, "gateway", port) for source in ("client", "test") for port in ("http", "grpc")),
        *(("gateway", target, "worker") for target in workers),
        *((source, target, "any") for source in workers for target in workers),
        *(("monitor", target, "probe") for target in ROLES),
    }


def test_each_role_is_scraped_once_and_not_through_the_public_service():
    objects = render(*EVERYTHING)
    monitor = objects["ServiceMonitor", "metrics"]["spec"]
    scraped = [
        (role, service["spec"].get("clusterIP"))
        for role in ROLES
        for (kind, _), service in objects.items()
        if kind == "Service" and selects(monitor["selector"], service)
        if selects({"matchLabels": service["spec"]["selector"]}, pod(objects, role))
        for port in service["spec"]["ports"]
        if port["name"] == monitor["endpoints"][0]["port"]
    ]
    assert scraped == [(role, "None") for role in ROLES]
