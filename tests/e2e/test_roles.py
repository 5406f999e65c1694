"""Prompts are placed by load, and workers change roles, with no answer changed."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import psutil
import pytest

from tests.release.processes import reserve_port
from tests.support.prompts import answer, prose
from tests.support.servers import Process, Server, wait_until

OPTIONS = {"max_tokens": 30, "seed": 1, "ignore_eos": True}


def tokens(seed, length):
    return random.Random(seed).choices(range(3, 280), k=length)


def roles(server):
    return {worker["address"]: worker["role"] for worker in server.workers()}


def set_role(server, worker, role):
    return server.http.post("/set_role", json={"worker": worker, "role": role})


def test_a_follow_up_stays_with_its_history_and_a_long_prompt_leaves_the_streams(smol, plain):
    with Server(smol, "--chunked-prefill-size", 128, placement=None) as server:
        stream = server.client.stream("Count.", max_tokens=4000, ignore_eos=True)
        next(stream)
        wait_until(lambda: server.workers("decode")[0]["load"]["stream_step_seconds"])
        document = prose(19, 300)
        first = server.client.generate(document, **OPTIONS)
        second = server.client.generate(f"{document} Is that so?", **OPTIONS)
        stream.close()
    assert first.finish.trace.transferred > 250
    assert (second.finish.trace.transferred, second.finish.trace.cached > 250) == (0, True)
    assert answer(second) == answer(plain.client.generate(f"{document} Is that so?", **OPTIONS))


def test_roles_change_under_load_and_the_cache_stays(tiny):
    with Server(tiny, "--poison-freed-pages") as server, ThreadPoolExecutor(4) as threads:
        expected = [answer(server.client.generate(tokens(i, 90), **OPTIONS)) for i in range(4)]
        first, second = roles(server)
        assert "only decode worker" in set_role(server, second, "prefill").text
        assert set_role(server, "127.0.0.1:1", "prefill").status_code == 404
        pids = {worker["pid"] for worker in server.workers()}
        stop = Event()
        answered = []

        def ask(index):
            while not stop.is_set():
                salt = f"{index} {len(answered)}"
                reply = server.client.generate(tokens(index, 90), **OPTIONS, cache_salt=salt)
                assert answer(reply) == expected[index]
                answered.append(index)

        clients = [threads.submit(ask, index) for index in range(4)]
        try:
            for prefill, decode in [(first, second), (second, first), (first, second)]:
                set_role(server, prefill, "decode").raise_for_status()
                set_role(server, decode, "prefill").raise_for_status()
                goal = len(answered) + 8
                wait_until(lambda goal=goal: len(answered) > goal or any(c.done() for c in clients))
        finally:
            stop.set()
        for client in clients:
            client.result()

        assert roles(server) == {first: "decode", second: "prefill"}
        assert {worker["pid"] for worker in server.workers()} == pids
        assert server.client.generate(tokens(0, 90), **OPTIONS).finish.trace.cached >= 80
        assert server.client.generate(tokens(9, 90), **OPTIONS).finish.trace.transferred == 89

        # The decode worker comes back as a prefill worker, so the other must change again.
        psutil.Process(server.workers("decode")[0]["pid"]).kill()
        wait_until(lambda: roles(server) == {first: "prefill", second: "decode"})
        assert answer(server.client.generate(tokens(1, 90), **OPTIONS)) == expected[1]
        server.wait_until_idle()


@pytest.mark.thorough
def test_two_elastic_gateways_with_one_list_of_workers_make_one_change(tiny):
    with ExitStack() as stack:
        ports = [reserve_port(stack) for _ in range(3)]
        workers = [
            stack.enter_context(Process("decode", "--model", tiny, "--port", port, "--elastic"))
            for port in ports
        ]
        for worker in workers:
            worker.wait_for("ready")
        flags = "--grpc-port=0", "--elastic", "--workers", *(f"127.0.0.1:{port}" for port in ports)
        gateways = [stack.enter_context(Server(tiny, *flags, role="gateway")) for _ in range(2)]
        for gateway in gateways:
            wanted = ["prefill", "decode", "decode"]
            wait_until(lambda g=gateway, wanted=wanted: list(roles(g).values()) == wanted)
        for seed, gateway in enumerate(gateways):
            assert gateway.client.generate(tokens(seed, 90), **OPTIONS).finish.trace.transferred
        assert sum(worker.log.count("now a ") for worker in workers) == 1
