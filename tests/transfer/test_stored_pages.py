"""Pages that an earlier version stored are still found and read. Never regenerate the sample."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch

from splitserve.common import page_hash
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.kernels.cpu.jit import HAS_FMA
from splitserve.worker.rank import Rank

SAMPLE = Path(__file__).parent / "stored"
TOKENS = list(range(32))


@pytest.mark.skipif(not HAS_FMA, reason="this processor's pages have another fingerprint")
@pytest.mark.parametrize("version", ["1"])
def test_a_stored_sample_holds_what_is_computed_today(version, tmp_path):
    store = shutil.copytree(SAMPLE / version, tmp_path / "pages")
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": str(store)}
    model = load_model(WorkerConfig(str(SAMPLE / "model"), max_total_tokens=64, **tiers))
    # The tokens are computed into pages 0 and 1, and loaded from the sample into pages 2 and 3.
    model.runner.launch(
        [Slice(tokens=TOKENS, start=0, page_table=[0, 1], sampling_params=None)]
    ).wait()
    host_cache = Rank(model).host_caches[False]
    namespace = page_hash.namespace("a salt")

    async def load():
        await host_cache.storage.ready()
        page_hashes = page_hash.hash_pages(namespace, TOKENS, page_size=16)
        return await host_cache.load(
            "storage", namespace, page_hashes, pages=[2, 3], recompute_seconds=60
        )

    assert asyncio.run(load()).num_pages == 2
    assert model.pool[:2].abs().mean() > 0.1
    assert torch.equal(model.pool[2:], model.pool[:2])


@pytest.mark.skipif(not HAS_FMA, reason="this processor's pages have another fingerprint")
@pytest.mark.parametrize("version", ["1"])
@pytest.mark.parametrize("kind", ["recurrent", "window"])
def test_a_stored_snapshot_holds_what_is_computed_today(kind, version, tmp_path):
    sample = SAMPLE / "snapshots" / kind
    store = shutil.copytree(sample / version, tmp_path / "pages")
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": str(store)}
    model = load_model(WorkerConfig(str(sample / "model"), max_total_tokens=64, **tiers))
    # The last state page is computed into page 2, and loaded from the sample into page 3.
    model.runner.launch([Slice(TOKENS, 0, [0, 1], sampling_params=None, state_table=[1, 2])]).wait()
    host_cache = Rank(model).host_caches[True]
    namespace = page_hash.namespace("a salt")

    async def load():
        await host_cache.storage.ready()
        page_hashes = page_hash.hash_pages(namespace, TOKENS, page_size=16)[1:]
        return await host_cache.load("storage", namespace, page_hashes, [3], recompute_seconds=60)

    assert asyncio.run(load()).num_pages == 1
    states = model.pools.states
    assert states[2].abs().mean() > 0.01
    assert torch.equal(states[3], states[2])
