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
    """A stand-in for a node, which gives each pod an address, its environment and its volumes.

    Volumes are folders under `folder`. `secrets` holds those that the chart does not make itself.
    """

    def __init__(self, objects, folder, secrets):
        self._objects = objects
        self._folder = folder
        self._secrets = secrets | {
            manifest["metadata"]["name"]: _decode_secret(manifest)
            for (kind, _), manifest in objects.items()
            if kind == "Secret"
        }
        # The chart's ports are fixed, so each pod has a loopback address that no other test uses.
        subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(2, 255), 2))
        self.addresses = {name: f"{subnet}.{index}" for index, name in enumerate(pods(objects), 1)}

    def start(self, name):
        """Start a pod's container, and return its process."""
        spec = container(self._objects, name)
        address = self.addresses[name]
        mounts = self._mount(name)

        def localize(text):
            """Replace mount paths, Service names and the wildcard address with local ones."""
            if mounts:
                paths = rf"(^|=)({'|'.join(mounts)})(?=/|$)"
                text = re.sub(paths, lambda match: f"{match[1]}{mounts[match[2]]}", text)
            text = re.sub(r"([\w-]+)\.default\.svc:(\d+)", self._resolve_service, text)
            # A pod has no interface but its own.
            return f"--host={address}" if text == "--host=::" else text

        env = {
            variable["name"]: self._env_value(variable, address, localize)
            for variable in spec["env"]
        }
        if index := pod(self._objects, name)["metadata"]["labels"].get(WORKER_INDEX):
            leader = self.addresses[spec["name"]]
            env |= {"LWS_LEADER_ADDRESS": leader, "LWS_WORKER_INDEX": index}

        def expand_variables(text):
            return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

        command = [*spec["command"], *spec.get("args", ())]
        argv = [localize(expand_variables(text)) for text in command]
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.defpath])
        return Process(command=argv, env={"PATH": path} | env, cwd=self._folder)

    def url(self, name, port):
        """Return the HTTP URL of a pod's named port."""
        return f"http://{self.addresses[name]}:{port_number(container(self._objects, name), port)}"

    def passes(self, name, kind):
        """Return whether a pod passes its probe of this kind, such as "readinessProbe"."""
        probe = container(self._objects, name)[kind]
        url = self.url(name, probe["httpGet"]["port"]) + probe["httpGet"]["path"]
        try:
            return httpx.get(url, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _env_value(self, variable, address, localize):
        match variable:
            case {"value": value}:
                return localize(value)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return address
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secrets[name][key]
        raise NotImplementedError(variable)

    def _resolve_service(self, match):
        """Return the HOST:PORT of the one pod behind a matched Service name and port."""
        service_name, service_port = match.groups()
        (service,) = (
            manifest["spec"]
            for (kind, _), manifest in self._objects.items()
            if kind == "Service" and manifest["metadata"]["name"] == service_name
        )
        selector = {"matchLabels": service["selector"]}
        (pod_name,) = (
            name for name in self.addresses if selects(selector, pod(self._objects, name))
        )
        (port,) = (entry for entry in service["ports"] if entry["port"] == int(service_port))
        target_port = port_number(container(self._objects, pod_name), port["targetPort"])
        is_headless = "clusterIP" in service  # Nothing translates the port of a headless Service.
        return f"{self.addresses[pod_name]}:{service_port if is_headless else target_port}"

    def _mount(self, name):
        """Make a folder for each of a pod's volumes, and return the folders by mount path.

        A claim is the folder with the claim's name, so pods share it.
        """
        pod_spec = pod(self._objects, name)["spec"]
        volumes = {volume["name"]: volume for volume in pod_spec.get("volumes", ())}
        mounts = {}
        for mount in container(self._objects, name).get("volumeMounts", ()):
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            folder = self._folder / (claim or f"{name}-{mount['name']}")
            mounts[mount["mountPath"]] = folder
            folder.mkdir(exist_ok=True)
            if "secret" in volume:
                for key, value in self._secrets[volume["secret"]["secretName"]].items():
                    (folder / key).write_text(value)
            if mount["name"] == "home":
                _share_compiled_kernels(folder)
        return mounts


def _decode_secret(manifest):
    return {key: base64.b64decode(value).decode() for key, value in manifest["data"].items()}


def _share_compiled_kernels(home):
    """Link our kernel cache into a pod's home. Compiling would take longer than the tests do."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitserve")
    cache.mkdir(parents=True, exist_ok=True)
    (home / ".cache").mkdir()
    (home / ".cache" / "splitserve").symlink_to(cache)
