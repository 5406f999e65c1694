"""Renders the chart with helm, and finds pods and containers among the rendered objects."""

import copy
import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import require

CHART = Path(__file__).parents[2] / "helm"
CPU = "--values", CHART / "values-cpu.yaml"
EVERYTHING = "--values", Path(__file__).with_name("everything.yaml")
ROLES = "gateway", "prefill", "decode"
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


class HelmError(Exception):
    """A helm command failed. The message is what it wrote to stderr."""


def helm(*args, values=None, env=None):
    """Run helm and return its output. `values` reaches it as a values file on stdin."""
    require("helm")
    command = ["helm", *map(str, args)]
    if values:
        command += ["--values", "-"]
    result = subprocess.run(
        command, input=json.dumps(values), env=env, capture_output=True, text=True
    )
    if result.returncode:
        raise HelmError(result.stderr)
    return result.stdout


def render(*args, **values):
    """Render the release `splitserve`, and return its objects by kind and name.

    The names lack their common prefix, so a key is for example ("Deployment", "gateway").
    """
    text = helm("template", "splitserve", CHART, *args, values={"model": "a/model"} | values)
    return {
        (manifest["kind"], manifest["metadata"]["name"].removeprefix("splitserve-")): manifest
        for manifest in yaml.safe_load_all(text)
    }


def pods(objects):
    """Return the pods of one replica of every workload, by name.

    A group's leader has its role's name, and the other members are ROLE-1, ROLE-2 and so on.
    """
    by_name = {}
    for (kind, name), manifest in objects.items():
        if kind == "Pod":
            by_name[name] = manifest
        elif kind == "Deployment":
            by_name[name] = manifest["spec"]["template"]
        elif kind == "LeaderWorkerSet":
            role = name.removesuffix("-group")
            group = manifest["spec"]["leaderWorkerTemplate"]
            for index in range(group["size"]):
                member = copy.deepcopy(group["workerTemplate"])
                member["metadata"]["labels"][WORKER_INDEX] = str(index)
                by_name[f"{role}-{index}" if index else role] = member
    return by_name


def pod(objects, name):
    return pods(objects)[name]


def container(objects, name):
    """Return the only container of the pod with this name."""
    (only,) = pod(objects, name)["spec"]["containers"]
    return only


def selects(selector, pod):
    """Return whether a label selector matches a pod. Only the operator `In` can match."""
    labels = pod["metadata"]["labels"]
    return selector["matchLabels"].items() <= labels.items() and all(
        rule["operator"] == "In" and labels.get(rule["key"]) in rule["values"]
        for rule in selector.get("matchExpressions", ())
    )


def port_number(container, name):
    """Return the number of a container's named port."""
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]
