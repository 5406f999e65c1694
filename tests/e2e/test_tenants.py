"""Priorities and tenants, through a split server that runs two requests at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve import Client
from tests.support.servers import Server, wait_until

FLAGS = "--max-running-requests", 2, "--tenants", "a=key-a", "b=key-b", "--admin-api-key", "admin"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(smol):
    with Server(smol, *FLAGS, "--isolate-tenants", "--max-queued-requests", 2) as server:
        server.http.headers["authorization"] = "Bearer admin"
        yield server


def complete(server, key, **body):
    body = {"prompt": list(range(100, 140)), "max_tokens": 2, "ignore_eos": True} | body
    return server.http.post(
        "/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
    )


def test_tenants_have_caches_and_series_of_their_own(server):
    replies = [complete(server, key).json() for key in ("key-a", "key-b", "key-a")]
    assert [reply["trace"]["cached"] for reply in replies] == [0, 0, 32]
    assert server.metric("splitserve_tenant_tokens_total", tenant="a", kind="prompt") == 80
    assert server.metric("splitserve_tenant_requests_total", tenant="b") == 1
    for name in ("queue_seconds", "prefill_seconds", "transfer_seconds", "seconds"):
        assert server.metric(f"splitserve_request_{name}_count") == 3
    assert server.metric("splitserve_request_prompt_tokens_sum") == 120
    assert complete(server, "admin").status_code == 401
    assert server.http.get("/metrics", headers={"authorization": "Bearer key-a"}).status_code == 401


def test_a_higher_priority_takes_the_place_of_a_running_request(server):
    with Client(server.grpc_address, api_key="key-a") as client:
        stream = client.stream("Count.", n=2, **ENDLESS)
        next(stream)
        assert complete(server, "key-a", priority=1).status_code == 200
        assert server.http.get("/server_info").json()["requests_in_flight"] == 2
        stream.close()
    server.wait_until_idle()


def test_a_tenant_that_fills_the_queue_at_any_priority_shuts_no_other_out(server):
    with ThreadPoolExecutor(4) as threads:
        for _ in range(4):
            threads.submit(complete, server, "key-a", priority=99, **ENDLESS)
        try:
            wait_until(lambda: server.http.get("/server_info").json()["requests_in_flight"] == 4)
            assert complete(server, "key-a").status_code == 429
            assert complete(server, "key-b").status_code == 200
        finally:
            aborted = server.http.post("/abort_request", json={"abort_all": True}).json()
    assert aborted == {"aborted": 4}
