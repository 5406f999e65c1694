"""Running helm on the chart."""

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
    pass


def helm(*args, values=None, env=None):
    require("helm")
    command = ["helm", *map(str, args), *(["--values", "-"] if values else [])]
    done = subprocess.run(
        command, input=json.dumps(values), env=env, capture_output=True, text=True
    )
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def render(*args, **values):
    """The objects of the release `splitserve`, by kind and by the rest of their name."""
    text = helm("template", "splitserve", CHART, *args, values={"model": "a/model"} | values)
    return {
        (each["kind"], each["metadata"]["name"].removeprefix("splitserve-")): each
        for each in yaml.safe_load_all(text)
    }


def pods(objects):
    """One replica of everything. A group's leader has its role's name, and the next is ROLE-1."""
    found = {}
    for (kind, name), each in objects.items():
        if kind == "Pod":
            found[name] = each
        elif kind == "Deployment":
            found[name] = each["spec"]["template"]
        elif kind == "LeaderWorkerSet":
            role, group = name.removesuffix("-group"), each["spec"]["leaderWorkerTemplate"]
            for index in range(group["size"]):
                member = copy.deepcopy(group["workerTemplate"])
                member["metadata"]["labels"][WORKER_INDEX] = str(index)
                found[f"{role}-{index}" if index else role] = member
    return found


def pod(objects, name):
    return pods(objects)[name]


def container(objects, name):
    (only,) = pod(objects, name)["spec"]["containers"]
    return only


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    return selector["matchLabels"].items() <= labels.items() and all(
        rule["operator"] == "In" and labels.get(rule["key"]) in rule["values"]
        for rule in selector.get("matchExpressions", ())
    )


def port_number(container, name):
    return {port["name"]: port["containerPort"] for port in container["ports"]}[name]
