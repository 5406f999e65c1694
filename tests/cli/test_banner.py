"""The start-up block in cases that are costly to start for real, or that need a GPU."""

import io
import json
import socket
import sys
from dataclasses import replace

import pytest

from splitserve.cli import banner
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.proto.worker.v1 import worker_pb2 as pb
from tests.cli.block import BLOCK, block_rows

GATEWAY = GatewayConfig(model="folder", served_model_name="m", port=80, grpc_port=81)


@pytest.fixture
def worker(tmp_path):
    """Return a function that makes a worker's report."""
    (tmp_path / "config.json").write_text("{}")

    def make(role="decode", num_pages=100, adapters=(), **settings):
        info = pb.InfoResponse(
            role=role,
            fingerprint={"dtype": "float16", "kv_cache_dtype": "float16", "quantization": "None"},
            max_length_tokens=500,
            page_size_tokens=10,
            pages={"total": num_pages},
            adapters=[{"name": name} for name in adapters],
        )
        return banner.WorkerReport(WorkerConfig(model=str(tmp_path), **settings), info)

    return make


def rows(*workers, gateway=GATEWAY):
    return block_rows(banner.render("m", gateway, list(workers)))


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("rediss://user:hunter2@store:1/0", "Valkey at store:1"),
        ("redis://store?password=hunter2", "Valkey at store"),
        ("redis://store?password=a@hunter2", "Valkey"),
        ("redis://hunter2:12/3@store", "Valkey at store"),
        ("redis://:a@hunter2#b@store", "Valkey at store"),
        ("redis://:[hunter2@store", "Valkey at store"),
        ("unix://:hunter2@/run/store", "Valkey at /run/store"),
        ("/pages", "/pages"),
        (None, "/cache/splitserve/pages"),
    ],
)
def test_storage_is_named_without_its_password(worker, monkeypatch, place, shown):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    report = worker(enable_hierarchical_cache=True, hicache_size=1.5, hicache_storage=place)
    assert rows(report)["Tiers"] == f"host memory (1.5 GB per worker), then {shown} (10 GB)"


def test_gpus_and_unequal_pools_are_listed(worker):
    shown = rows(
        worker("prefill", num_pages=300, device="cuda", base_gpu_id=1, pp_size=2),
        worker(num_pages=100, device="cuda", base_gpu_id=3),
        worker(num_pages=200, device="cuda", base_gpu_id=1),
    )
    assert shown["Device"] == "cuda:1, cuda:2, cuda:3"
    assert shown["Workers"] == "1 prefill (2 ranks each: pp 2), 2 decode"
    assert shown["KV pool"].startswith(
        "3000 tokens per prefill worker, 1000 to 2000 tokens per decode worker"
    )


def test_a_checkpoints_own_quantization_is_named(worker, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "awq"}})
    )
    assert rows(worker())["Types"].endswith("quantization awq (from the checkpoint)")


def test_many_adapters_are_cut_short(worker):
    report = worker(enable_lora=True, adapters="abcdefghij", speculative_algorithm="NGRAM")
    assert rows(report)["Adapters"] == "a, b, c, d, e, f, g, h and 2 more"
    assert rows(report)["Speculation"] == "NGRAM"


def test_an_open_address_is_shown_as_bound_and_the_ready_line_has_one_to_call(worker):
    gateway = replace(GATEWAY, host="::", probe_port=82)
    text = banner.render("m", gateway, [worker()])
    assert block_rows(text)["HTTP"] == "http://[::]:80 (no API key)"
    assert block_rows(text)["Probes"] == "http://[::]:82"
    assert BLOCK.search(text)["url"] == "http://[::1]:80"


def test_a_worker_that_has_just_died_does_not_hold_back_the_ready_line(capsys, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        banner.show("m", GATEWAY, [WorkerConfig(model="folder", port=closed.getsockname()[1])])
    assert list(block_rows(capsys.readouterr().out)) == ["Model", "HTTP", "gRPC"]
    assert "did not report" in caplog.text


def test_a_name_that_the_locale_cannot_encode_is_escaped(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    banner.show("caf\xe9", GATEWAY, workers=[])
    assert b"caf\\xe9" in stdout.buffer.getvalue()
