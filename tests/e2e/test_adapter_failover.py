"""A stream keeps its failover after its adapter has been replaced or unloaded."""

import shutil
import signal
from contextlib import ExitStack

import grpc
import pytest

from splitserve import NotFoundError
from splitserve.cli.placement import reserve_port
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from tests.support.adapters import save_adapter
from tests.support.servers import Process, Server, wait_until

SAMPLED = {"max_tokens": 400, "seed": 1, "ignore_eos": True}
LORA_CONFIG = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
NAMES = "kept", "overwritten", "unloaded", "lost", "unused"


def served_digests(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        return set(rpc.WorkerServiceStub(channel).Info(pb.InfoRequest()).adapter_digests)


def token_ids(chunks):
    return [token.token_id for chunk in chunks for token in chunk.tokens]


@pytest.mark.thorough
def test_streams_move_with_their_old_weights_which_are_then_freed(tiny, tmp_path):
    """The streams begin on a worker that freezes. A second gateway then changes their adapters.

    The worker that takes over must keep `overwritten`, and read the others from their old paths.
    """

    def save(folder, seed):
        return save_adapter(tiny, tmp_path / folder, seed=seed, **LORA_CONFIG)

    def start_worker(port, names):
        adapters = [f"{name}={tmp_path / name}" for name in names]
        flags = "--model", tiny, "--port", port, "--lora-paths", *adapters
        return stack.enter_context(Process("decode", *flags))

    def start_gateway(*ports):
        flags = [f"--decode-workers=127.0.0.1:{port}" for port in ports]
        return stack.enter_context(Server(tiny, *flags, "--worker-timeout=300", role="gateway"))

    def post(route, name, **body):
        assert admin.http.post(route, json={"lora_name": name, **body}).is_success

    for seed, name in enumerate(NAMES):
        save(name, seed)
    with ExitStack() as stack:
        first_port, second_port = (
            reserve_port(stack, "127.0.0.1", port=0, flag="--port") for _ in range(2)
        )
        first = start_worker(first_port, NAMES)
        start_worker(second_port, ["unused"])
        gateway = start_gateway(first_port, second_port)
        admin = start_gateway(second_port)
        wait_until(lambda: len(gateway.workers()) == 2 and admin.workers())
        digests = max((worker["adapters"] for worker in gateway.workers()), key=len)
        expected = {
            name: token_ids(gateway.client.stream("the", model=name, **SAMPLED))
            for name in NAMES[:4]
        }
        streams = {name: gateway.client.stream("the", model=name, **SAMPLED) for name in expected}
        first_chunks = {name: next(stream) for name, stream in streams.items()}
        first.popen.send_signal(signal.SIGSTOP)

        post("/load_lora_adapter", "overwritten", lora_path=str(tmp_path / "overwritten"))
        shutil.rmtree(tmp_path / "lost")
        new_path = str(save("overwritten", 9))
        for name in NAMES:
            post("/load_lora_adapter", name, lora_path=new_path)
        post("/unload_lora_adapter", "unloaded")
        # A worker that frees this one would free the others too, if no request used them.
        wait_until(lambda: digests["unused"] not in served_digests(second_port))
        first.popen.kill()

        with pytest.raises(NotFoundError, match="lost is not a folder"):
            list(streams.pop("lost"))
        for name, stream in streams.items():
            assert token_ids([first_chunks[name], *stream]) == expected[name]
        assert gateway.metric("splitserve_failovers_total", cause="lost") == 4
        wait_until(lambda: served_digests(second_port).isdisjoint(digests.values()))
