"""Cancellations, and workers that die or freeze."""

import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.prompts import answer, prose
from tests.support.servers import Server, at_once, wait_until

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


@pytest.fixture(scope="module")
def fragile(smol):
    with Server(smol, "--chunked-prefill-size", 32, "--transfer-timeout", 2) as server:
        yield server


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_prefill_worker_mid_transfer_loses_no_request(plain, fragile, fault):
    prompts = [prose(f"{fault}{n}", words) for n, words in enumerate([600, 60, 60])]
    victim = psutil.Process(fragile.workers("prefill")[0]["pid"])
    with ThreadPoolExecutor() as threads:
        pending = [threads.submit(fragile.client.generate, prompts[0], **HOW)]
        wait_until(lambda: fragile.pages("decode")["held"])
        pending += [threads.submit(fragile.client.generate, each, **HOW) for each in prompts[1:]]
        time.sleep(0.3)
        victim.send_signal(fault)
        results = [each.result() for each in pending]
    assert list(map(answer, results)) == [answer(plain.client.generate(p, **HOW)) for p in prompts]
    trace = results[0].finish.trace
    assert 0 < trace.transferred < trace.computed - 1 == results[0].finish.prompt_tokens - 1

    if fault == signal.SIGSTOP:
        victim.resume()
    wait_until(lambda: fragile.workers("prefill"))
    assert (fragile.workers("prefill")[0]["pid"] == victim.pid) == (fault == signal.SIGSTOP)
    fresh = prose(f"{fault} afterwards", 60)
    # The decode worker's own connection may need a moment more than the gateway's.
    time.sleep(1)
    completion = fragile.client.generate(fresh, **HOW)
    assert completion.finish.trace.transferred > 0
    assert answer(completion) == answer(plain.client.generate(fresh, **HOW))
    fragile.wait_until_idle()


def test_a_stream_resumes_on_a_restarted_decode_worker(plain, fragile):
    how, victim = {**HOW, "max_tokens": 100}, psutil.Process(fragile.workers("decode")[0]["pid"])
    chunks = fragile.client.stream(prose("resume", 40), **how)
    received = [next(chunks)]
    victim.kill()
    wait_until(lambda: fragile.http.get("/ready").status_code == 503)
    assert fragile.http.get("/health").status_code == 200
    received += chunks
    expected = plain.client.generate(prose("resume", 40), **how)
    assert "".join(chunk.text for chunk in received) == expected.text
    assert received[-1].finish.completion_tokens == 100
    assert received[-1].finish.trace.queue_ms > 1000  # The restart.
    fragile.wait_until_idle()
