"""How many pages the pool of a worker gets."""

import pytest
import torch

from splitserve.config import WorkerConfig
from splitserve.engine.startup import sizing
from splitserve.errors import StartupError

GIB = 2**30
MIB = 2**20


def pages_for(settings, context):
    config = WorkerConfig("m", **settings)
    budget = sizing.host_budget(config, model_bytes=2 * GIB, context=context)
    return sizing.num_pool_pages(config, budget, page_bytes=MIB)


@pytest.fixture(autouse=True)
def a_machine_of_16_gib(monkeypatch):
    monkeypatch.setattr(sizing, "memory_bytes", lambda: 16 * GIB)


@pytest.mark.parametrize(
    ("settings", "context", "pages"),
    [
        ({}, 8192, 4096),
        ({}, 131072, 8192),
        ({"memory_share": 0.25}, 8192, 1024),
        ({"mem_fraction_static": 0.75}, 8192, 10240),
        ({"max_total_tokens": 100}, 8192, 6),
    ],
)
def test_pool_size(settings, context, pages):
    assert pages_for(settings, context) == pages


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mem_fraction_static": 0.1}, "too little memory"),
        ({"max_total_tokens": 10**6}, "too little memory"),
        ({"max_total_tokens": 15}, "at least one page"),
    ],
)
def test_an_impossible_pool_is_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        pages_for(settings, 8192)


@pytest.mark.parametrize(("free_gib", "is_short"), [(60, False), (9, True)])
def test_a_gpu_worker_warns_if_other_processes_hold_its_share(
    free_gib, is_short, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * GIB)
    budget = sizing.gpu_budget(WorkerConfig("m", device="cuda", mem_fraction_static=0.75))
    assert budget.allowed_bytes == (23 if is_short else 58) * GIB
    assert ("other processes leave it only 25" in caplog.text) == is_short
