"""Cancellations, and workers that die or freeze."""

import itertools
import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.prompts import answer, prose
from tests.support.servers import Process, Server, at_once, is_gone, wait_until

HOW = {"max_tokens": 20, "seed": 3, "ignore_eos": True}


def open_request(server, **body):
    """A raw connection, so that it can be dropped at any moment."""
    host, port = server.url.removeprefix("http://").split(":")
    connection, content = socket.create_connection((host, int(port))), json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(content)}\r\n"
    connection.sendall(f"{head}\r\n{content}".encode())
    return connection


def test_random_cancellations_change_no_other_reply(plain, cramped):
    def prompt(index):  # Three documents, so that kept requests wait on cancelled ones' pages.
        return f"{prose(index % 3, 90)} {prose(index, 25)}"

    def run(client):
        rng = random.Random(client)
        if client < 3:
            return [
                answer(cramped.client.generate(prompt(client + 3 * n), **HOW)) for n in range(3)
            ]
        for _ in range(14):
            body = {"prompt": prompt(rng.randrange(99)), "stream": rng.random() < 0.5, **HOW}
            with open_request(cramped, **body):
                time.sleep(2 ** rng.uniform(-9, 1.5))
        return []

    kept = [each for results in at_once(run, range(8)) for each in results]
    order = [client + 3 * n for client in range(3) for n in range(3)]
    assert kept == [answer(plain.client.generate(prompt(index), **HOW)) for index in order]
    cramped.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work_on_both_workers(split, stream):
    before = split.pages("prefill")["cached"]
    with open_request(split, prompt=[100 + stream] * 4000, stream=stream):
        wait_until(lambda: split.pages("decode")["held"] and split.pages("prefill")["held"])
    split.wait_until_idle()
    assert split.pages("prefill")["cached"] - before < 125  # of the prompt's 250 pages


def test_closing_a_grpc_stream_cancels_generation(split):
    before = split.pages("decode")["cached"]
    chunks = split.client.stream([77], max_tokens=8000, ignore_eos=True)
    next(chunks)
    chunks.close()
    split.wait_until_idle()
    assert split.pages("decode")["cached"] - before < 50


def busy_decoder(server):
    return next((each for each in server.workers("decode") if each["pages"]["held"]), None)


@pytest.fixture(scope="module")
def fragile(smol):
    flags = "--decode 2 --chunked-prefill-size 32 --transfer-timeout 2 --worker-timeout 3"
    with Server(smol, *flags.split(), "--drain-timeout", 0.05) as server:
        yield server


@contextmanager
def unsupervised(server):
    """`serve` kills a worker that is frozen for 20 s, and on a busy machine replies take longer."""
    server.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.popen.send_signal(signal.SIGCONT)


def pulled_tokens(server):
    return server.metric("splitserve_worker_prompt_tokens_total", role="decode", source="peer")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_prefill_worker_mid_transfer_loses_no_request(plain, fragile, fault):
    prompts = [prose(f"{fault}{n}", words) for n, words in enumerate([600, 60, 60])]
    victim, before = psutil.Process(fragile.workers("prefill")[0]["pid"]), pulled_tokens(fragile)
    with unsupervised(fragile), ThreadPoolExecutor() as threads:
        pending = [threads.submit(fragile.client.generate, prompts[0], **HOW)]
        wait_until(lambda: pulled_tokens(fragile) > before)
        pending += [threads.submit(fragile.client.generate, each, **HOW) for each in prompts[1:]]
        wait_until(lambda: fragile.http.get("/server_info").json()["requests_in_flight"] == 3)
        victim.send_signal(fault)
        results = [each.result() for each in pending]
        if fault == signal.SIGSTOP:
            victim.resume()
    assert list(map(answer, results)) == [answer(plain.client.generate(p, **HOW)) for p in prompts]
    trace = results[0].finish.trace
    assert 0 < trace.transferred < trace.computed - 1 == results[0].finish.prompt_tokens - 1

    wait_until(lambda: fragile.workers("prefill"))
    assert (fragile.workers("prefill")[0]["pid"] == victim.pid) == (fault == signal.SIGSTOP)
    fresh = (prose(f"{fault} afterwards {n}", 60) for n in itertools.count())

    def pulls_again():
        completion = fragile.client.generate(prompt := next(fresh), **HOW)
        assert answer(completion) == answer(plain.client.generate(prompt, **HOW))
        return completion.finish.trace.transferred

    wait_until(pulls_again, 30)  # A decode worker may reconnect later than the gateway.
    fragile.wait_until_idle()


STORY = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    },
    "minItems": 9,
}
DEMANDING = {
    "messages": [{"role": "user", "content": f"Invent nine people. {prose('people', 30)}"}],
    "response_format": {"type": "json_schema", "json_schema": {"schema": STORY}},
    "n": 3,
    "seed": 7,
    "temperature": 1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.3,
    "repetition_penalty": 1.1,
    "max_tokens": 90,
    "logprobs": True,
    "stream": True,
}


def stream_with(server, fault):
    """Each choice's bytes and logprobs. The fault comes after the 20th event."""
    choices = [[] for _ in range(3)]
    with server.http.stream("POST", "/v1/chat/completions", json=DEMANDING) as reply:
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
        for count, event in enumerate(events):
            (choice,) = json.loads(event)["choices"]
            choices[choice["index"]].append(choice)
            if count == 20:
                fault()
    return [
        (
            "".join(each["delta"]["content"] for each in own),
            [entry for each in own for entry in each["logprobs"]["content"]],
            own[-1]["finish_reason"],
        )
        for own in choices
    ]


@pytest.fixture(scope="module")
def undisturbed(plain):
    return stream_with(plain, lambda: None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGSTOP, "lost"), (signal.SIGTERM, "moved"), (signal.SIGKILL, "lost")],
)
def test_a_stream_moves_to_another_decode_worker(fragile, undisturbed, fault, cause):
    wait_until(lambda: [w["draining"] for w in fragile.workers("decode")] == [False, False])
    victims, before = [], fragile.metric("splitserve_failovers_total", cause=cause)

    def strike():
        victims.append(psutil.Process(busy_decoder(fragile)["pid"]))
        victims[0].send_signal(fault)

    with unsupervised(fragile):
        assert stream_with(fragile, strike) == undisturbed
        assert fragile.metric("splitserve_failovers_total", cause=cause) == before + 1
        if fault == signal.SIGSTOP:
            victims[0].resume()
    if fault == signal.SIGSTOP:
        wait_until(lambda: victims[0].pid in [each["pid"] for each in fragile.workers()])
    else:
        wait_until(lambda: is_gone(victims[0]))
    fragile.wait_until_idle()


@pytest.mark.thorough
def test_a_stream_resumes_on_a_worker_restarted_at_the_same_address(fragile, undisturbed):
    def kill_all():
        for worker in fragile.workers("decode"):
            psutil.Process(worker["pid"]).kill()
        wait_until(lambda: fragile.http.get("/ready").status_code == 503)
        assert fragile.http.get("/health").status_code == 200

    assert stream_with(fragile, kill_all) == undisturbed
    fragile.wait_until_idle()


@pytest.mark.thorough
def test_a_reply_with_no_limit_uses_any_worker_and_moves_when_it_outgrows_one(tiny):
    common, how = ("decode", "--model", tiny, "--port", 0), {"seed": 1, "ignore_eos": True, "n": 2}
    with (
        Process(*common, "--max-total-tokens", 64) as small,
        Process(*common, "--max-total-tokens", 160) as large,
    ):
        addresses = [each.wait_for(r"ready on (\S+),")[1] for each in (small, large)]
        with Server(tiny, "--decode-workers", *addresses, role="gateway") as gateway:

            def replies(first, **limit):
                chunks = list(gateway.client.stream([first] * 9, **how, **limit))
                return [[t for c in chunks if c.choice == n for t in c.tokens] for n in (0, 1)]

            unlimited = [replies(first) for first in range(4)]
            assert all(each["totals"]["generated_tokens"] for each in gateway.workers())
            assert unlimited == [replies(first, max_tokens=151) for first in range(4)]
