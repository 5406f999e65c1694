"""One fleet with everything switched on: keys, TLS, limits, logs, traces, probes and draining."""

import json
import os
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import httpx
import openai
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from splitserve import AuthenticationError, Client, DeadlineError, OverloadedError
from splitserve.proto.worker.v1 import worker_pb2, worker_pb2_grpc
from splitserve.rpc.network import parse_address
from tests.support.servers import COMMAND, Process, wait_until

SECRETS = {"API_KEY": "user-key", "ADMIN_API_KEY": "admin-key", "CLUSTER_TOKEN": "cluster-token\n"}
ENVIRONMENT = os.environ | {f"SPLITSERVE_{name}": value for name, value in SECRETS.items()}
ENVIRONMENT |= {"OTEL_BSP_SCHEDULE_DELAY": "100"}
REQUEST_HEAD = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer user-key\r\n"
# This takes long, because the fleet's decode worker runs its choices one at a time.
LONG = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "n": 100}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP collector that keeps each span that it gets, as (service name, span)."""

    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            (service,) = (
                attribute.value.string_value
                for attribute in group.resource.attributes
                if attribute.key == "service.name"
            )
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def write_certificates(folder):
    """Write a new authority's certificate, and a certificate and key that it has issued."""
    authority = trustme.CA()
    leaf = authority.issue_cert("splitserve", "127.0.0.1")
    files = {
        "ca.crt": authority.cert_pem,
        "tls.crt": leaf.cert_chain_pems[0],
        "tls.key": leaf.private_key_pem,
    }
    for name, content in files.items():
        content.write_to_path(folder / name)


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """A process for each role, a trace collector, and clients that have the user's key."""
    folder = tmp_path_factory.mktemp("tls")
    write_certificates(folder)
    collector = Collector()
    otlp = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, otlp)
    otlp_port = otlp.add_insecure_port("127.0.0.1:0")
    common = ["--model", tiny, "--port", 0, "--probe-port", 0, "--cluster-tls", folder]
    common += ["--log-format=json", "--log-level=debug", "--drain-timeout=60"]
    common += [f"--otlp-traces-endpoint=127.0.0.1:{otlp_port}"]
    otlp.start()
    with ExitStack() as stack:
        stack.callback(otlp.stop, grace=None)

        def start(role, *flags):
            return stack.enter_context(Process(role, *common, *flags, env=ENVIRONMENT))

        roles = {"prefill": start("prefill"), "decode": start("decode", "--max-running-requests=1")}
        ports = {role: worker.wait_for(r"ready on \S+:(\d+),")[1] for role, worker in roles.items()}
        flags = [f"--{role}-workers=localhost:{port}" for role, port in ports.items()]
        flags += ["--ssl-certfile", folder / "tls.crt", "--ssl-keyfile", folder / "tls.key"]
        flags += ["--max-queued-requests=110", "--max-queued-tokens=600", "--placement=static"]
        roles["gateway"] = start("gateway", *flags)
        ready = roles["gateway"].wait_for(r"HTTP on (\S+), gRPC on ([\d.:]+)")
        address, grpc_address = ready.groups()
        _, http_port = parse_address(address)
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        http = httpx.Client(
            base_url=f"https://{address}",
            verify=trust,
            trust_env=False,
            timeout=60,
            headers=bearer("user-key"),
        )
        yield SimpleNamespace(
            roles=roles,
            ports=ports,
            folder=folder,
            trust=trust,
            spans=collector.spans,
            address=address,
            http_port=http_port,
            grpc_address=grpc_address,
            http=stack.enter_context(http),
            client=stack.enter_context(
                Client(grpc_address, api_key="user-key", tls=folder / "ca.crt")
            ),
        )
        assert not any("Traceback" in process.log for process in roles.values())


def probe(process, path):
    """Send a GET to a process's probe port."""
    address = process.wait_for(r"probes on ([\d.:]+)")[1]
    return httpx.get(f"http://{address}{path}", trust_env=False)


def connect(fleet):
    """Open a TLS socket to the gateway. Its buffer is small, so unread output soon backs up."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    raw.connect(("127.0.0.1", fleet.http_port))
    return fleet.trust.wrap_socket(raw, server_hostname="127.0.0.1")


def server_info(fleet):
    return fleet.http.get("/server_info", headers=bearer("admin-key")).json()


def wait_until_idle(fleet):
    """Wait until the gateway has no request, and no worker holds a page or has one waiting."""

    def is_busy(worker):
        return worker["pages"]["held"] or worker["load"]["waiting"]

    wait_until(lambda: not server_info(fleet)["requests_in_flight"], seconds=20)
    wait_until(lambda: not any(map(is_busy, server_info(fleet)["workers"])), seconds=20)


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        ("/health", [200, 200, 200, 200]),
        ("/ready", [200, 200, 200, 200]),
        ("/v1/models", [401, 401, 200, 401]),
        ("/openapi.json", [401, 401, 200, 401]),
        ("/server_info", [401, 401, 401, 200]),
        ("/metrics", [401, 401, 401, 200]),
    ],
)
def test_each_route_needs_its_own_key(fleet, path, statuses):
    attempts = {"authorization": ""}, bearer("user-ke"), bearer("user-key"), bearer("admin-key")
    assert [fleet.http.get(path, headers=headers).status_code for headers in attempts] == statuses


def test_the_official_client_and_grpc_need_the_key_and_tls(fleet):
    def models(key):
        transport = openai.DefaultHttpxClient(verify=fleet.trust)
        with openai.OpenAI(
            base_url=f"https://{fleet.address}/v1", api_key=key, http_client=transport
        ) as client:
            return client.models.list().data

    assert models("user-key")
    with pytest.raises(openai.AuthenticationError):
        models("wrong")
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{fleet.address}/health", trust_env=False)
    with Client(fleet.grpc_address, tls=fleet.folder / "ca.crt") as keyless:
        for call in (keyless.model_info, lambda: keyless.generate("a")):
            with pytest.raises(AuthenticationError):
                call()
    trusted = grpc.ssl_channel_credentials((fleet.folder / "ca.crt").read_bytes())
    with grpc.secure_channel(fleet.grpc_address, trusted) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_needs_a_certificate_and_the_token(fleet, role):
    pems = [(fleet.folder / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")]

    def status(pems, token):
        credentials = grpc.ssl_channel_credentials(*pems)
        with grpc.secure_channel(f"127.0.0.1:{fleet.ports[role]}", credentials) as channel:
            stub = worker_pb2_grpc.WorkerServiceStub(channel)
            call = stub.Info.future(worker_pb2.InfoRequest(), metadata=list(bearer(token).items()))
            return call.code().name

    assert status(pems, "cluster-token") == "OK"
    assert status(pems, "user-key") == "UNAUTHENTICATED"
    assert status(pems[:1], "cluster-token") == "UNAVAILABLE"  # It has no client certificate.


def test_a_request_is_followed_through_all_three_roles_and_its_prompt_is_not(fleet):
    trace_id = "ab" * 16
    prompt = "the confidential matter of the purple giraffe"
    headers = {"x-request-id": "my-id", "traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    reply = fleet.http.post("/v1/completions", json={"prompt": prompt}, headers=headers)
    assert reply.headers["x-request-id"] == "my-id"
    assert reply.json()["trace"]["transferred"] > 16

    def spans():
        """Return the request's span in each role, or None until all three have arrived."""
        by_service = {
            service: span for service, span in fleet.spans if span.trace_id.hex() == trace_id
        }
        if len(by_service) != 3:
            return None
        return [by_service[f"splitserve-{role}"] for role in ("gateway", "decode", "prefill")]

    gateway, decode, prefill = wait_until(spans, seconds=20)
    assert (decode.parent_span_id, prefill.parent_span_id) == (gateway.span_id, decode.span_id)
    assert "giraffe" not in str(fleet.spans)
    for role, process in fleet.roles.items():
        lines = [json.loads(line) for line in process.log.splitlines()]
        assert {line["role"] for line in lines if line.get("request_id") == "my-id"} == {role}
        assert not any(secret in process.log for secret in ("giraffe", "-key", "cluster-token"))


def test_metrics_and_top(fleet):
    metrics_before = probe(fleet.roles["gateway"], "/metrics").text
    chunks = fleet.client.stream(range(100, 160), max_tokens=9, ignore_eos=True)
    chunk_sizes = [len(chunk.tokens) for chunk in chunks if chunk.tokens]
    whole_fleet = fleet.http.get("/metrics", headers=bearer("admin-key")).text
    by_role = {role: probe(process, "/metrics").text for role, process in fleet.roles.items()}

    def value(text, prefix):
        """Return the value of the first sample whose line starts with `prefix`."""
        sample = next(line for line in text.splitlines() if line.startswith(prefix))
        return float(sample.split()[-1])

    assert value(by_role["gateway"], "splitserve_time_to_first_token_seconds_count") >= 1
    # On a busy machine the first chunk has several tokens, and no gap comes before any of them.
    gaps = "splitserve_inter_token_seconds_count"
    assert sum(chunk_sizes) == 9
    assert value(by_role["gateway"], gaps) - value(metrics_before, gaps) == 9 - chunk_sizes[0]
    # If probe ports repeated the workers' metrics, scraping every pod would count them many times.
    assert "splitserve_worker_pages" not in by_role["gateway"]
    for name in (
        "transfer_bytes_total",
        "transfer_bandwidth_bytes_per_second",
        "generated_tokens_total",
    ):
        prefix = f'splitserve_worker_{name}{{role="decode"'
        assert value(by_role["decode"], prefix) == value(whole_fleet, prefix) > 0

    top = [*COMMAND, "top", "--port", str(fleet.http_port), "--interval=0.1"]
    top += ["--tls", fleet.folder / "ca.crt"]
    table = subprocess.run(top, env=ENVIRONMENT, capture_output=True, text=True).stdout
    rows = [line.split()[:3] for line in table.splitlines()[4:]]
    assert rows == [[f"127.0.0.1:{port}", role, "up"] for role, port in fleet.ports.items()]


def test_overload_is_refused_and_passes(fleet):
    def post(**body):
        return fleet.http.post("/v1/completions", json={"max_tokens": 1, **body})

    with (
        ThreadPoolExecutor() as threads,
        fleet.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}),
    ):
        too_many = post(prompt=[5], n=30)
        admitted = threads.submit(post, prompt=[7] * 400)
        wait_until(lambda: server_info(fleet)["queued_tokens"] == 400, seconds=20)
        too_long = post(prompt=[8] * 400)
        with pytest.raises(OverloadedError):
            fleet.client.generate([8] * 400)
    for refusal, cause in ((too_many, "requests"), (too_long, "tokens")):
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert cause in refusal.json()["error"]["message"]
    assert admitted.result().status_code == post(prompt=[8] * 400, n=30).status_code == 200


def test_a_deadline_ends_the_work_even_if_the_gateway_cannot(fleet):
    reply = fleet.http.post("/v1/completions", json=LONG, headers={"x-request-timeout": "0.3"})
    assert reply.status_code == 504
    wait_until_idle(fleet)
    gateway = fleet.roles["gateway"].popen
    with Client(
        fleet.grpc_address, api_key="user-key", tls=fleet.folder / "ca.crt", timeout=1.5
    ) as client:
        chunks = client.stream([5], n=100, max_tokens=500, ignore_eos=True)
        next(chunks)
        gateway.send_signal(signal.SIGSTOP)
        try:
            idle = 'splitserve_worker_requests{role="decode",state="waiting"} 0.0'
            wait_until(lambda: idle in probe(fleet.roles["decode"], "/metrics").text, seconds=5)
        finally:
            gateway.send_signal(signal.SIGCONT)
        with pytest.raises(DeadlineError):
            list(chunks)
        wait_until_idle(fleet)
        with pytest.raises(DeadlineError):
            client.generate_many([[5]], n=100, max_tokens=500, ignore_eos=True)
    wait_until_idle(fleet)
    metrics = probe(fleet.roles["gateway"], "/metrics").text
    assert 'requests_total{outcome="deadline"} 3.0' in metrics


def test_a_deadline_covers_the_upload(fleet):
    with connect(fleet) as slow:
        head = f"{REQUEST_HEAD}X-Request-Timeout: 0.2\r\nContent-Length: 9\r\n"
        slow.sendall(f"{head}\r\n{{".encode())  # Only the first byte of the body is ever sent.
        assert slow.recv(12) == b"HTTP/1.1 504"


def test_a_client_that_stops_reading_holds_nothing(fleet):
    body = json.dumps(LONG | {"n": 5, "stream": True, "logprobs": 20})
    with connect(fleet) as stalled:
        head = f"{REQUEST_HEAD}Content-Length: {len(body)}\r\nConnection: close\r\n"
        stalled.sendall(f"{head}\r\n{body}".encode())
        wait_until(lambda: server_info(fleet)["requests_in_flight"], seconds=20)
        # This wait is longer, because generating all of the tokens takes a while.
        wait_until(lambda: not server_info(fleet)["requests_in_flight"])
        wait_until_idle(fleet)
        assert stalled.makefile("rb").read().count(b'"finish_reason":"length"') == 5


def test_sigterm_lets_open_streams_finish_and_takes_no_more(fleet):
    """This test stops the fleet, so it comes last."""
    options = {"n": 8, "max_tokens": 500, "ignore_eos": True}
    over_grpc = fleet.client.stream([5], **options)
    next(over_grpc)
    with ThreadPoolExecutor() as threads:
        body = {"prompt": [6], **options}
        over_http = threads.submit(fleet.http.post, "/v1/completions", json=body)
        wait_until(lambda: server_info(fleet)["requests_in_flight"] == 16, seconds=20)
        wait_until(lambda: server_info(fleet)["workers"][1]["load"]["waiting"] > 7, seconds=20)
        for role in ("gateway", "decode"):
            parent = psutil.Process(fleet.roles[role].popen.pid)
            # The children get the signal too, as they do under systemd.
            for member in (parent, *parent.children(recursive=True)):
                member.terminate()
            wait_until(
                lambda role=role: probe(fleet.roles[role], "/ready").status_code == 503, seconds=20
            )
            assert probe(fleet.roles[role], "/health").status_code == 200
        refusal = fleet.http.post("/v1/completions", json={"prompt": [5]})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert sum(bool(chunk.finish) for chunk in over_grpc) == 8
        assert over_http.result().json()["usage"]["completion_tokens"] == 4000
    fleet.roles["prefill"].popen.terminate()
    assert [process.popen.wait(20) for process in fleet.roles.values()] == [0, 0, 0]
