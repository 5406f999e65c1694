"""Runs rendered pods as local processes, supplying only what Kubernetes would."""

import base64
import os
import random
import re
import sysconfig
from pathlib import Path

import httpx

from tests.helm.chart import WORKER_INDEX, container, pod, pods, port_number, selects
from tests.support.servers import Process


class Kubelet:
    def __init__(self, objects, folder, secrets):
        self._objects, self._folder = objects, folder
        self._secrets = secrets | {
            each["metadata"]["name"]: {
                key: base64.b64decode(value).decode() for key, value in each["data"].items()
            }
            for (kind, _), each in objects.items()
            if kind == "Secret"
        }
        # The chart's ports are fixed, so each pod has a loopback address that no other test uses.
        subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(2, 255), 2))
        self.addresses = {name: f"{subnet}.{index}" for index, name in enumerate(pods(objects), 1)}

    def start(self, name):
        spec, address = container(self._objects, name), self.addresses[name]
        mounts = self._mount(name)

        def localize(text):
            if mounts:
                paths = rf"(^|=)({'|'.join(mounts)})(?=/|$)"
                text = re.sub(paths, lambda found: f"{found[1]}{mounts[found[2]]}", text)
            text = re.sub(r"([\w-]+)\.default\.svc:(\d+)", self._resolve, text)
            return text.replace("0.0.0.0", address)  # A pod has no interface but its own.

        env = {each["name"]: self._value(each, address, localize) for each in spec["env"]}
        if index := pod(self._objects, name)["metadata"]["labels"].get(WORKER_INDEX):
            leader = self.addresses[spec["name"]]
            env |= {"LWS_LEADER_ADDRESS": leader, "LWS_WORKER_INDEX": index}
        argv = [
            localize(re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text))
            for text in (*spec["command"], *spec.get("args", ()))
        ]
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.defpath])
        return Process(command=argv, env={"PATH": path} | env, cwd=self._folder)

    def url(self, name, port):
        return f"http://{self.addresses[name]}:{port_number(container(self._objects, name), port)}"

    def passes(self, name, kind):
        probe = container(self._objects, name)[kind]
        url = self.url(name, probe["httpGet"]["port"]) + probe["httpGet"]["path"]
        try:
            return httpx.get(url, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _value(self, variable, address, localize):
        match variable:
            case {"value": value}:
                return localize(value)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return address
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secrets[name][key]
        raise NotImplementedError(variable)

    def _resolve(self, found):
        (service,) = (
            each["spec"]
            for (kind, _), each in self._objects.items()
            if kind == "Service" and each["metadata"]["name"] == found[1]
        )
        selector = {"matchLabels": service["selector"]}
        (name,) = (each for each in self.addresses if selects(selector, pod(self._objects, each)))
        (port,) = (each for each in service["ports"] if each["port"] == int(found[2]))
        target = port_number(container(self._objects, name), port["targetPort"])
        # Nothing translates the port of a headless Service.
        return f"{self.addresses[name]}:{found[2] if 'clusterIP' in service else target}"

    def _mount(self, name):
        """Folders by mount path. A claim is the folder of that name."""
        volumes = {
            each["name"]: each for each in pod(self._objects, name)["spec"].get("volumes", ())
        }
        mounts = {}
        for mount in container(self._objects, name).get("volumeMounts", ()):
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            folder = mounts[mount["mountPath"]] = self._folder / (
                claim or f"{name}-{mount['name']}"
            )
            folder.mkdir(exist_ok=True)
            if "secret" in volume:
                for key, value in self._secrets[volume["secret"]["secretName"]].items():
                    (folder / key).write_text(value)
            if mount["name"] == "home":
                _lend_compiled_kernels(folder)
        return mounts


def _lend_compiled_kernels(home):
    """Compiling them afresh would take longer than all the rest."""
    ours = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitserve")
    ours.mkdir(parents=True, exist_ok=True)
    (home / ".cache").mkdir()
    (home / ".cache" / "splitserve").symlink_to(ours)
