"""What the templates decide. test_api_server.py shows that the results are valid."""

import json

import pytest
import yaml

from splitserve.cli.flags import build_parser
from splitserve.cli.flags import parallel as parallel_flags
from splitserve.version import VERSION
from tests.helm.chart import (
    CHART,
    CPU,
    EVERYTHING,
    ROLES,
    HelmError,
    container,
    helm,
    pod,
    pods,
    render,
    selects,
)

TWO_NODES = {"parallel": {"tp": 2, "nodes": 2}}
CLAIM = {"persistentVolumeClaim": {"claimName": "claim"}}
MOUNT = {"extraVolumeMounts": [{"name": "own", "mountPath": "/own/"}]}


def lora(**adapters):
    return {"lora": {"enabled": True, "adapters": adapters}}


def tiers(**storage):
    return {"tieredCache": {"enabled": True, "storage": storage}}


def parsed(objects, role):
    args = [arg.replace("$(LWS_WORKER_INDEX)", "1") for arg in container(objects, role)["args"]]
    return build_parser().parse_args(args)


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
        ({"service": {"ipFamilies": ["ipv6"]}}, "service.ipFamilies"),
        ({"ingress": {"enabled": True}}, "ingress.host is required"),
        ({"gateway": TWO_NODES}, "only workers have ranks"),
        ({"workers": {"parallel": {"tp": 0}}}, "workers.parallel.tp"),
        ({"workers": {"parallel": {"ep": 4}}, "decode": TWO_NODES}, "decode.parallel: ep"),
        ({"prefill": {"parallel": {"pp": 3, "nodes": 2}}}, "prefill.parallel: nodes"),
        ({"workers": {"extraArgs": ["--tensor-parallel-size", "2"]}}, "set parallel.tp"),
        ({"workers": {"extraArgs": ["-tp", "2"]}}, "set parallel.tp"),
        ({"workers": {"extraArgs": ["--pipeline_parallel_size=2"]}}, "set parallel.pp"),
        ({"decode": {"extraArgs": ["--nnodes=2"]}}, "set parallel.nodes"),
        ({"decode": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "gives a pod 1"),
        ({"decode": TWO_NODES | {"disruptionBudget": {"maxUnavailable": "9%"}}}, "be a number"),
        ({"lora": {"adapters": {"a": "a/b"}}}, "needs lora.enabled"),
        ({"lora": lora(a="a/b", b="a/b")["lora"] | {"maxLoaded": 1}}, "more than lora.maxLoaded"),
        (lora(default="a/b"), 'the name "default"'),
        (lora(a="/models/a"), "adapters.a is on no volume"),
        (lora(a="/own/a") | {"prefill": MOUNT}, "on no volume of decode"),
        ({"tieredCache": {"storage": {"urlSecret": "valkey"}}}, "needs tieredCache.enabled"),
        (tiers(volume=CLAIM, urlSecret="valkey"), "not both"),
        (tiers(volume={"nfs": {"readOnly": True}}), "must be writable"),
        (tiers(urlSecret="redis://valkey"), "storage.urlSecret"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)


def test_the_command_line_takes_every_flag():
    objects = render(*EVERYTHING)
    _, prefill, decode = (parsed(objects, role) for role in ROLES)
    assert (prefill.nnodes, prefill.node_rank, decode.nnodes) == (2, 1, None)
    for args in (prefill, decode):
        assert (args.device, args.transfer_interface) == ("cuda", "mlx5_0:1,mlx5_1:1")
        assert args.lora_paths == ["chat=someone/chat", "sql=/models/sql"]
        assert (args.max_lora_rank, args.max_loras_per_batch, args.max_loaded_loras) == (16, 2, 8)
        assert (args.hicache_size, args.hicache_storage_size) == (0.5, 1e6)


def test_special_tokens_are_escaped_only_if_asked():
    assert parsed(render(escapeSpecialTokens=True), "gateway").escape_special_tokens
    assert not parsed(render(), "gateway").escape_special_tokens


def test_the_models_source_reaches_every_role():
    overrides = {"rope_scaling": {"rope_type": "yarn", "factor": 4.5}}
    objects = render(revision="1234567", tokenizer="a/b", hfOverrides=overrides)
    for role in ROLES:
        args = parsed(objects, role)
        assert (args.revision, args.tokenizer) == ("1234567", "a/b")
        assert json.loads(args.hf_overrides) == overrides


def test_the_parsers_reach_the_gateway():
    gateway = parsed(render(toolCallParser="glm47", reasoningParser="glm45"), "gateway")
    assert (gateway.tool_call_parser, gateway.reasoning_parser) == ("glm47", "glm45")
    assert parsed(render(), "gateway").tool_call_parser is None


@pytest.mark.parametrize("pod_ip", ["10.0.0.7", "fd00::7"])
def test_each_role_listens_in_its_pods_ip_family(pod_ip):
    objects = render()
    for role in ROLES:
        args = [arg.replace("$(POD_IP)", pod_ip) for arg in container(objects, role)["args"]]
        assert build_parser().parse_args(args).host == ("::" if role == "gateway" else pod_ip)


def test_the_public_service_gets_a_second_ip_family_only_if_asked():
    families = {"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]}
    assert families.items() <= render(service=families)["Service", "gateway"]["spec"].items()
    assert not families.keys() & render()["Service", "gateway"]["spec"].keys()


@pytest.mark.parametrize(
    ("parallel", "sizes", "gpus"),
    [
        ({"ep": 4}, [4, 3, 4], 12),
        ({"tp": 4, "ep": 2, "pp": 1}, [4, None, 2], 4),
        ({"tp": 8, "nodes": 3}, [8, 3, None], 8),
    ],
)
def test_gpus_and_shared_memory_follow_from_the_sizes(parallel, sizes, gpus):
    objects = render(workers={"parallel": {"pp": 3}}, decode={"parallel": parallel})
    fields = parallel_flags.config_fields(parsed(objects, "decode"), "decode")
    assert [fields["tp_size"], fields["pp_size"], fields["ep_size"]] == sizes
    for role, count in {"prefill": 3, "decode": gpus}.items():
        assert container(objects, role)["resources"]["limits"] == {"nvidia.com/gpu": count}
        volumes = {volume["name"]: volume for volume in pod(objects, role)["spec"]["volumes"]}
        assert volumes["shm"]["emptyDir"]["sizeLimit"] == f"{count}Gi"


def test_a_group_restarts_scales_and_is_evicted_as_one():
    objects = render(*EVERYTHING)
    group = objects["LeaderWorkerSet", "prefill-group"]
    assert group["spec"]["leaderWorkerTemplate"]["restartPolicy"] == "RecreateGroupOnPodRestart"
    assert "replicas" not in group["spec"] and ("Deployment", "prefill") not in objects
    assert ("Service", "prefill-group") not in objects, "the controller makes that one"
    assert objects["HorizontalPodAutoscaler", "prefill"]["spec"]["scaleTargetRef"] == {
        "apiVersion": group["apiVersion"],
        "kind": group["kind"],
        "name": group["metadata"]["name"],
    }
    budget = objects["PodDisruptionBudget", "prefill"]["spec"]["selector"]
    protected = {name for name, template in pods(objects).items() if selects(budget, template)}
    assert protected == {"prefill", "prefill-1"}


def test_a_name_too_long_for_a_groups_pods_is_refused():
    with pytest.raises(HelmError, match="shorter release name"):
        helm("template", "a" * 24, CHART, values={"model": "m", "prefill": TWO_NODES})


def test_an_adapter_may_be_on_an_extra_volume_or_in_the_image():
    objects = render(**lora(a="/own", b="/owned/b"), workers=MOUNT)
    assert parsed(objects, "decode").lora_paths == ["a=/own", "b=/owned/b"]


@pytest.mark.parametrize(
    ("storage", "place"),
    [
        ({}, {"value": "none"}),
        ({"volume": CLAIM}, {"value": "/var/cache/splitserve/pages"}),
        ({"urlSecret": "own"}, {"valueFrom": {"secretKeyRef": {"name": "own", "key": "url"}}}),
    ],
)
def test_only_workers_are_told_of_the_page_store(storage, place):
    objects = render(**tiers(**storage))
    for role in ROLES:
        env = {variable.pop("name"): variable for variable in container(objects, role)["env"]}
        assert env.get("SPLITSERVE_HICACHE_STORAGE") == (None if role == "gateway" else place)


@pytest.mark.parametrize(
    ("args", "limits"),
    [
        ((), {"nvidia.com/gpu": 1}),
        (EVERYTHING, {"nvidia.com/gpu": 1, "rdma/ib": 1}),
        (("--set", r"decode.resources.limits.nvidia\.com/mig-3g=1"), {"nvidia.com/mig-3g": 1}),
        (
            ("--set", r"workers.rdma.resources.nvidia\.com/hostdev=2"),
            {"nvidia.com/gpu": 1, "nvidia.com/hostdev": 2},
        ),
        (CPU, {"cpu": 2, "memory": "6Gi"}),
    ],
)
def test_only_workers_get_devices(args, limits):
    objects = render(*args)
    assert container(objects, "decode")["resources"]["limits"] == limits
    assert "limits" not in container(objects, "gateway")["resources"]


def test_only_the_fast_values_choose_a_numerics_mode():
    fast = render("--values", CHART / "values-cpu-fast.yaml")
    released = render(*CPU)
    for role in ("prefill", "decode"):
        container(fast, role)["args"].remove("--activation-dtype=bfloat16")
    assert pods(fast) == pods(released)


def test_a_roles_settings_go_on_top_of_the_workers():
    def settings(value):
        return {
            "extraArgs": [f"--threads={value}"],
            "extraEnv": [{"name": "X", "value": value}],
            "nodeSelector": {"pool": value, f"has{value}": "yes"},
        }

    objects = render(workers=settings("1"), prefill=settings("2"))
    for role, values in {"gateway": [], "prefill": ["1", "2"], "decode": ["1"]}.items():
        args = container(objects, role)["args"]
        env = container(objects, role)["env"]
        assert [arg[-1] for arg in args if arg.startswith("--threads")] == values
        assert [variable["value"] for variable in env if variable["name"] == "X"] == values[-1:]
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
    peers = pods(objects)
    peers |= {app: {"metadata": {"labels": {"app": app}}} for app in ("client", "monitor", "other")}
    peers["another release"] = json.loads(json.dumps(peers["decode"]))
    peers["another release"]["metadata"]["labels"]["app.kubernetes.io/instance"] = "another"
    allowed = {
        (source, target, port["port"])
        for (kind, _), policy in objects.items()
        if kind == "NetworkPolicy"
        for target in peers
        if selects(policy["spec"]["podSelector"], peers[target])
        for rule in policy["spec"]["ingress"]
        for source in peers
        if any(selects(peer["podSelector"], peers[source]) for peer in rule["from"])
        for port in rule.get("ports", [{"port": "any"}])
    }
    workers = "prefill", "prefill-1", "decode"
    assert allowed == {
        *((source, "gateway", port) for source in ("client", "test") for port in ("http", "grpc")),
        *(("gateway", target, "worker") for target in workers),
        *((source, target, "any") for source in workers for target in workers),
        *(("monitor", target, "probe") for target in ("gateway", *workers)),
    }


def test_each_role_is_scraped_once_and_not_through_the_public_service():
    objects = render(*EVERYTHING)
    monitor = objects["ServiceMonitor", "metrics"]["spec"]
    scraped = [
        (name, service["spec"].get("clusterIP"))
        for name, template in pods(objects).items()
        for (kind, _), service in objects.items()
        if kind == "Service" and selects(monitor["selector"], service)
        if selects({"matchLabels": service["spec"]["selector"]}, template)
        for port in service["spec"]["ports"]
        if port["name"] == monitor["endpoints"][0]["port"]
    ]
    assert sorted(scraped) == sorted((role, "None") for role in ROLES)


def test_an_elastic_pool_replaces_both_roles_and_scales_on_its_backlog():
    pool = {"enabled": True, "replicas": 4, "minDecode": 2, "autoscaling": {"enabled": True}}
    secrets = {"tenants": "keys", "adminApiKey": "admin"}
    objects = render(elastic=pool, targetItlMs=40, secrets=secrets, isolateTenants=True)
    assert {name for kind, name in objects if kind == "Deployment"} == {"gateway", "elastic"}
    gateway = parsed(objects, "gateway")
    assert (gateway.elastic, gateway.min_decode_workers, gateway.isolate_tenants) == (True, 2, True)
    assert len(gateway.workers) == 1
    assert parsed(objects, "elastic").target_itl_ms == 40
    metric = objects["HorizontalPodAutoscaler", "elastic"]["spec"]["metrics"][-1]["pods"]
    assert metric["metric"]["name"] == "splitserve_worker_backlog_seconds"
    assert metric["target"]["averageValue"] == "2000m"
