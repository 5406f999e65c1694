"""Real splitserve processes on loopback, and ways to wait for what they do."""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from splitserve import Client

COMMAND = (sys.executable, "-m", "splitserve")


def wait_until(condition, seconds=120, pause=0.02):
    """Call `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


async def until(condition):
    """Let the event loop run until `condition()` is true."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def at_once(function, items):
    """Call `function` on every item, each in its own thread, and return the results in order."""
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def is_gone(process):
    """Return whether a psutil process has exited, even if its parent has not reaped it yet."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    """A running command whose output is kept in `log`. Leaving its `with` block kills it."""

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
        """Wait until the log matches `pattern`, and return the match. Fail if the process exits."""

        def search_log():
            assert self.popen.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(search_log, seconds=240)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.popen.kill()
        self.popen.wait()
        print(self.log)  # pytest shows this when a test has failed.
        self._folder.cleanup()


class Server(Process):
    """A running `splitserve serve` or `splitserve gateway`, with HTTP, OpenAI and gRPC clients.

    Entering it waits until it is ready. Leaving it fails if its log has a traceback or a leak.
    Unless `placement` is None, prompts go to a prefill worker whatever the load, so pages move.
    """

    def __init__(self, model, *flags, role="serve", placement="static", **popen):
        if placement:
            flags = "--placement", placement, *flags
        super().__init__(role, "--model", model, "--port", 0, *flags, **popen)
        self.model = str(model)
        self._ready = r"ready: HTTP on http://" if role == "serve" else "HTTP on "

    def __enter__(self):
        try:
            addresses = self.wait_for(self._ready + r"([\d.:]+), gRPC on ([\d.]+:\d+)")
        except BaseException:
            super().__exit__()
            raise
        self.url = f"http://{addresses[1]}"
        self.grpc_address = addresses[2]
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
        """Return the workers that /server_info lists: all of them, or those of one role."""
        listed = self.http.get("/server_info").json()["workers"]
        return [worker for worker in listed if role in (None, worker["role"])]

    def metric(self, name, **labels):
        """Return the sum of a metric's samples that have these labels. Fail if there is none."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values
        return sum(values)

    def pages(self, role):
        """Return the page counts of the first worker of a role."""
        return self.workers(role)[0]["pages"]

    def wait_until_pages_move(self):
        """Wait until prompts are split. A peer that has died goes unused until it is probed."""

        def moves_pages():
            reply = self.client.generate(range(3, 60), max_tokens=2, cache_salt=uuid.uuid4().hex)
            return reply.finish.trace.transferred

        wait_until(moves_pages)

    def wait_until_idle(self, seconds=30):
        """Wait until no page is held, then check that every page is free or cached."""

        def page_counts():
            return [worker[pool] for worker in self.workers() for pool in ("pages", "state_pages")]

        wait_until(lambda: not any(pages["held"] for pages in page_counts()), seconds)
        for pages in page_counts():
            assert pages["free"] + pages["cached"] == pages["total"]
