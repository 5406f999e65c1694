"""A fleet under load rolls from the release to the current code, one process at a time."""

import itertools
import json
import os
import random
import signal
import sys
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.release.processes import http_client, reserve_port, wait_until_ready
from tests.support.release import REPOSITORY, export_release
from tests.support.servers import Process, wait_until

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

CLIENTS = 6
PROMPT_TOKENS = 70  # Four whole pages and a part of one.
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 50},
    {"n": 2, "presence_penalty": 0.7, "repetition_penalty": 1.2},
    {"json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 20}},
    {"echo": True},
    {"stop": ["the"], "min_tokens": 30},
]
GATEWAYS = "gateway 1", "gateway 2"
# The prefill workers change between the two decode workers. So all prefill workers are old while
# one decode worker is new, and later all are new while one decode worker is old.
WORKERS = "decode 1", "prefill 1", "prefill 2", "decode 2"

# `python -m splitserve`, except that SIGUSR1 logs the files of the modules that it has imported.
LAUNCHER = """
import json, runpy, signal, sys

def log_files(*_):
    modules = [sys.modules[name] for name in list(sys.modules) if name.startswith("splitserve.")]
    files = [module.__file__ for module in modules if getattr(module, "__file__", None)]
    print("imported:", json.dumps(files), flush=True)

signal.signal(signal.SIGUSR1, log_files)
runpy.run_module("splitserve", run_name="__main__", alter_sys=True)
"""


class Member:
    """One place in the fleet. It keeps its ports when its process is replaced."""

    def __init__(self, role, stack, roots):
        self.role = role
        self.port = reserve_port(stack)
        probe_port = reserve_port(stack)
        self.flags = [f"--port={self.port}", f"--probe-port={probe_port}"]
        self.http = stack.enter_context(http_client(self.port))
        self._probe = stack.enter_context(http_client(probe_port))
        self._stack = stack
        self._roots = roots

    def start(self, version):
        self.version = version
        command = sys.executable, "-P", "-c", LAUNCHER
        environment = os.environ | {"PYTHONPATH": str(self._roots[version])}
        flags = list(self.flags)
        if (self.role, version) == ("gateway", "new"):
            flags.append("--placement=static")  # So every prompt's pages move.
        process = Process(self.role, *flags, command=command, env=environment)
        self.process = self._stack.enter_context(process)

    def wait_until_ready(self):
        """Wait for the process, and check that all its code is of the version that was asked."""
        wait_until_ready(self.process, self._probe)
        self.process.popen.send_signal(signal.SIGUSR1)
        files = json.loads(self.process.wait_for(r"imported: (\[.*\])")[1])
        package = self._roots[self.version] / "splitserve"
        assert any(Path(file).is_relative_to(package / self.role) for file in files)
        assert [file for file in files if not Path(file).is_relative_to(package)] == []

    def drain(self):
        self.process.popen.terminate()
        assert self.process.popen.wait(120) == 0, self.process.log
        assert "Traceback" not in self.process.log


class Fleet:
    """Two processes of each role, which all begin on the release."""

    def __init__(self, stack, model, release):
        roots = {"old": release.folder, "new": REPOSITORY}
        self.members = {
            name: Member(name.split()[0], stack, roots) for name in (*GATEWAYS, *WORKERS)
        }
        self.gateways = [self.members[name] for name in GATEWAYS]
        self.workers = [self.members[name] for name in WORKERS]
        # A busy machine must not pass for a dead worker.
        for worker in self.workers:
            worker.flags += ["--threads=1", "--max-total-tokens=4096", "--transfer-timeout=60"]
        for gateway in self.gateways:
            gateway.flags += ["--grpc-port=0", "--worker-timeout=60", "--wait-for-workers"]
            gateway.flags += [f"--{w.role}-workers=127.0.0.1:{w.port}" for w in self.workers]
        # The first decode worker finishes its streams. The second moves them to the new code.
        self.members["decode 2"].flags.append("--drain-timeout=0")
        for member in self.members.values():
            member.flags.append(f"--model={model}")
            member.start("old")
        for member in (*self.workers, *self.gateways):
            member.wait_until_ready()

    def reports(self, gateway):
        """Map each worker whose present process the gateway uses to what it says of itself."""
        listed = gateway.http.get("/server_info").json()["workers"]
        by_pid = {report["pid"]: report for report in listed}
        pids = {worker: worker.process.popen.pid for worker in self.workers}
        return {worker: by_pid[pid] for worker, pid in pids.items() if pid in by_pid}

    def wait_until_whole(self):
        for gateway in self.gateways:
            wait_until(lambda g=gateway: len(self.reports(g)) == len(self.workers), pause=0.1)

    def versions(self, role):
        return {member.version for member in self.members.values() if member.role == role}


def request_body(number):
    """A new salt keeps each prompt out of every cache, so that its pages must be transferred."""
    prompt = random.Random(number).choices(range(3, 280), k=PROMPT_TOKENS)
    body = {"prompt": prompt, "seed": number, "max_tokens": 100, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 1, "cache_salt": uuid.uuid4().hex}
    return body | OPTIONS[number % len(OPTIONS)]


def read_stream(response):
    """Return a stream's choices, with their pieces joined, and its trace."""
    assert response.status_code == 200, response.read()
    *lines, last = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert last == "[DONE]"
    choices = {}
    for event in map(json.loads, lines):
        assert "error" not in event, event
        (piece,) = event["choices"]
        choice = choices.setdefault(piece["index"], {"text": "", "tokens": []})
        logprobs = piece["logprobs"]
        columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
        choice["text"] += piece["text"]
        choice["tokens"] += zip(*columns, strict=True)
        choice["finish_reason"] = piece["finish_reason"]
    return choices, event["trace"]


class Load:
    """Clients that stream without a pause and never retry, behind a load balancer."""

    def __init__(self, stack, gateways):
        self._expected = []
        for number in range(2 * len(OPTIONS)):
            body = request_body(number)
            with gateways[0].http.stream("POST", "/v1/completions", json=body) as response:
                self._expected.append(read_stream(response)[0])
        self._lock = threading.Lock()
        self._rotation = list(gateways)
        self._unanswered = Counter()  # By gateway: the requests whose headers have not come.
        self._stopping = False
        self.sent = 0
        self.finished = {}  # By request number: the gateway, and the reply's trace.
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(setattr, self, "_stopping", True)
        self._clients = [threads.submit(self._run_client) for _ in range(CLIENTS)]

    def remove(self, gateway):
        """Send the gateway no more, and wait until it has begun to answer all that it has."""
        with self._lock:
            self._rotation.remove(gateway)
        self.wait_until(lambda: not self._unanswered[gateway])

    def add(self, gateway):
        with self._lock:
            self._rotation.append(gateway)

    def finished_since(self, first_number):
        with self._lock:
            return [result for number, result in self.finished.items() if number >= first_number]

    def wait_until(self, condition):
        """Wait for the condition, but raise at once if a client has failed."""

        def holds():
            for client in self._clients:
                if client.done():
                    client.result()
            return condition()

        wait_until(holds, pause=0.05)

    def finish(self):
        self._stopping = True
        for client in self._clients:
            client.result()

    def _run_client(self):
        while not self._stopping:
            with self._lock:
                number = self.sent
                self.sent += 1
                gateway = random.choice(self._rotation)
                self._unanswered[gateway] += 1
            kind = number % len(self._expected)
            body = request_body(kind)
            with gateway.http.stream("POST", "/v1/completions", json=body) as response:
                with self._lock:
                    self._unanswered[gateway] -= 1
                choices, trace = read_stream(response)
            assert choices == self._expected[kind]
            with self._lock:
                self.finished[number] = gateway, trace


def observe(fleet, load):
    """Watch a whole fleet until each process has worked. Return the pairs that surely met.

    No prompt may be recomputed meanwhile, since that is how a failed transfer would hide.
    """
    fleet.wait_until_whole()
    # Requests from before the fleet was whole could still fail over, so let them end.
    first_number = load.sent
    load.wait_until(lambda: all(number in load.finished for number in range(first_number)))
    before = fleet.reports(fleet.gateways[0])

    def growth(group, counter):
        now = fleet.reports(fleet.gateways[0])
        return {w: now[w][group][counter] - before[w][group][counter] for w in fleet.workers}

    def all_have_worked():
        results = load.finished_since(first_number)
        for _, trace in results:
            assert trace["transferred"] >= PROMPT_TOKENS - 1, "a prompt was recomputed"
        pulled = growth("totals", "peer_tokens")
        computed = growth("totals", "computed_tokens")
        work = [(pulled if w.role == "decode" else computed)[w] for w in fleet.workers]
        gateways = {gateway for gateway, _ in results}
        return len(results) >= 2 * len(OPTIONS) and gateways == set(fleet.gateways) and all(work)

    load.wait_until(all_have_worked)
    assert not any(growth("transfers", "failures").values())

    # If all of one role have the same version, each of the other role has met that version.
    pairs = set()
    for one, other in (("prefill", "decode"), ("gateway", "decode"), ("gateway", "prefill")):
        if 1 in (len(fleet.versions(one)), len(fleet.versions(other))):
            for first, second in itertools.product(fleet.versions(one), fleet.versions(other)):
                pairs.add(f"{first} {one}, {second} {other}")
    return pairs


@pytest.mark.parametrize(
    ("order", "gateway_pairs"),
    [
        ((*GATEWAYS, *WORKERS), {"new gateway, old decode", "new gateway, old prefill"}),
        ((*WORKERS, *GATEWAYS), {"old gateway, new decode", "old gateway, new prefill"}),
    ],
    ids=["gateways first", "workers first"],
)
def test_a_rolling_upgrade_loses_no_request_and_changes_no_token(
    order, gateway_pairs, tiny, tmp_path
):
    with ExitStack() as processes, ExitStack() as clients:
        fleet = Fleet(processes, tiny, export_release(tmp_path))
        load = Load(clients, fleet.gateways)
        pairs = observe(fleet, load)
        for name in order:
            member = fleet.members[name]
            if member.role == "gateway":
                load.remove(member)
            member.drain()
            member.start("new")
            member.wait_until_ready()
            if member.role == "gateway":
                load.add(member)
            pairs |= observe(fleet, load)
        load.finish()
        for member in fleet.members.values():
            member.drain()

    assert len(load.finished) == load.sent
    assert pairs >= {"old prefill, new decode", "new prefill, old decode", *gateway_pairs}


def test_no_worker_has_a_changed_role_while_a_released_gateway_uses_it(tiny, tmp_path):
    with ExitStack() as stack:
        roots = {"old": export_release(tmp_path).folder, "new": REPOSITORY}
        prefill, decode, new, old = members = [
            Member(role, stack, roots) for role in ("prefill", "decode", "gateway", "gateway")
        ]
        for member in members:
            member.flags.append(f"--model={tiny}")
        for gateway in (new, old):
            gateway.flags += ["--grpc-port=0", "--wait-for-workers"]
            gateway.flags += [f"--{w.role}-workers=127.0.0.1:{w.port}" for w in (prefill, decode)]
        for member in (prefill, decode, new):
            member.start("new")

        def roles(gateway):
            return [worker["role"] for worker in gateway.http.get("/server_info").json()["workers"]]

        new.wait_until_ready()
        wait_until(lambda: len(roles(new)) == 2)
        change = {"worker": f"127.0.0.1:{prefill.port}", "role": "decode"}
        new.http.post("/set_role", json=change).raise_for_status()
        old.start("old")
        old.wait_until_ready()
        wait_until(lambda: roles(old) == roles(new) == ["prefill", "decode"])
        assert "gateway of an older version" in new.http.post("/set_role", json=change).text
