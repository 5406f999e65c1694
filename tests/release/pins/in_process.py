"""Stores a case's pages from this process, which is many times quicker than starting a server.

This is the only file of the pins that imports the server's internals.
"""

import asyncio

import pytest
import torch

from splitserve.cli import settings
from splitserve.cli.flags.parser import build_parser
from splitserve.common import page_hash
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.kernels.cpu.jit import HAS_FMA
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.worker.rank import Rank
from tests.release.pins.cases import PROMPT

needs_fma = pytest.mark.skipif(not HAS_FMA, reason="without FMA, pages have another fingerprint")
# torch computes the rope table, and its powers differ in the last bit on other processors.
needs_avx2 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the pins are of processors with AVX2 or AVX-512",
)


def store_in_process(case, folder):
    """Load the model as a decode worker with the case's flags does, and store the prompt."""
    model_path, flags = case.prepare(folder)
    args = build_parser().parse_args(["decode", "--model", str(model_path), *flags])
    model = load_model(settings.worker_config(args, "decode"))
    asyncio.run(_store_prompt(model, folder / "adapter" if case.adapter else None))


async def _store_prompt(model, adapter_path):
    rank = Rank(model)
    adapter = ""
    if adapter_path:
        adapter = (await rank.LoadAdapter(pb.LoadAdapterRequest(path=str(adapter_path)))).digest
    pages = list(range(len(model.pool)))
    prompt = Slice(tokens=PROMPT, start=0, page_table=pages, sampling_params=None, adapter=adapter)
    model.runner.launch([prompt]).wait()

    namespace = page_hash.namespace(None, adapter)
    hashes = page_hash.hash_pages(namespace, PROMPT, model.config.page_size)
    await rank.Tiers(pb.TiersRequest())  # A store takes no page until it has been timed.
    await rank.Stage(pb.StageRequest(names=hashes, pages=pages[: len(hashes)]))
    await rank.Keep(pb.KeepRequest(namespace=namespace, names=hashes))
    async with asyncio.timeout(60):
        while (await rank.Tiers(pb.TiersRequest())).writing:
            await asyncio.sleep(0.005)
