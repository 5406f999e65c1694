"""Real splitserve processes, on loopback."""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from splitserve import Client

COMMAND = (sys.executable, "-m", "splitserve")


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    """A command whose output is kept."""

    def __init__(self, *args, command=COMMAND, **popen):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            argv = [*command, *map(str, args)]
            self.popen = subprocess.Popen(argv, stdout=log, stderr=log, **popen)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def found():
            assert self.popen.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(found, seconds=240)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.popen.kill()
        self.popen.wait()
        print(self.log)  # pytest shows this when a test has failed.
        self._folder.cleanup()


class Server(Process):
    """`splitserve serve`, or `splitserve gateway`, with clients for it."""

    def __init__(self, model, *flags, role="serve", **popen):
        super().__init__(role, "--model", model, "--port", 0, *flags, **popen)
        self.model = str(model)
        self._ready = r"ready: HTTP on http://" if role == "serve" else "HTTP on "

    def __enter__(self):
        try:
            found = self.wait_for(self._ready + r"([\d.:]+), gRPC on ([\d.]+:\d+)")
        except BaseException:
            super().__exit__()
            raise
        self.url, self.grpc_address = f"http://{found[1]}", found[2]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.client = Client(self.grpc_address)
        return self

    def __exit__(self, *exception):
        log = self.log
        for client in (self.http, self.openai, self.client):
            client.close()
        super().__exit__()
        assert "Traceback" not in log
        assert "leaked" not in log

    def workers(self, role=None):
        listed = self.http.get("/server_info").json()["workers"]
        return [worker for worker in listed if role in (None, worker["role"])]

    def metric(self, name, **labels):
        """The sum of the samples with these labels. There must be one."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples if each.name == name)
        values = [each.value for each in samples if labels.items() <= each.labels.items()]
        assert values
        return sum(values)

    def pages(self, role):
        return self.workers(role)[0]["pages"]

    def wait_until_idle(self, seconds=30):
        """No page is held, and every page is accounted for."""
        wait_until(lambda: not any(w["pages"]["held"] for w in self.workers()), seconds)
        for pages in (worker["pages"] for worker in self.workers()):
            assert pages["free"] + pages["cached"] == pages["total"]
