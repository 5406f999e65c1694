"""Runs workers on the fake GPU, one after another, and prints a report on each as JSON.

    python -m tests.kernels.gpu.meta.scenarios SCENARIOS_JSON [CAPABILITY]

A scenario has the fields of a `WorkerConfig`, and perhaps an "adapter" folder, or a fault to
"plant". With a capability such as 90, every kernel that was launched is then compiled for it.
"""

import asyncio
import contextlib
import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from tests.kernels.gpu.meta.fake_gpu import DEVICE, FakeGpu

gpu = FakeGpu()
gpu.install()  # before the product's modules take names from the libraries

from splitserve.common.activation import Activation  # noqa: E402
from splitserve.config import WorkerConfig  # noqa: E402
from splitserve.decode.policy import decode_policy  # noqa: E402
from splitserve.decode.speculative.setup import load_speculator  # noqa: E402
from splitserve.engine.logits_processor import LogitsProcessor, needs_logits_processor  # noqa: E402
from splitserve.engine.parallel.executor import follow  # noqa: E402
from splitserve.engine.scheduling.policy import arrival_order  # noqa: E402
from splitserve.engine.startup.loading import load_model  # noqa: E402
from splitserve.kernels.gpu import flashinfer_attention, flashinfer_build  # noqa: E402
from splitserve.kernels.gpu.backend import GpuKernels  # noqa: E402
from splitserve.kernels.gpu.device import CudaDevice  # noqa: E402
from splitserve.models.lora.peft import read_adapter  # noqa: E402
from splitserve.request import ImageSpan, Request, SamplingParams, Scoring, Tile  # noqa: E402
from splitserve.transfer.tiers.host_cache import HostCache  # noqa: E402
from splitserve.transfer.tiers.record import RecordFormat  # noqa: E402
from tests.kernels.gpu.meta.compiling import compile_all  # noqa: E402

SAMPLED = SamplingParams(
    max_tokens=3, temperature=0.7, top_p=0.9, top_k=5, seed=0, end_tokens=frozenset()
)


def planted(fault):
    """Return a context in which the product has a fault of this kind."""
    activate = GpuKernels.activate

    def before_silu(action):
        def faulty(kernels, x, activation):
            action(x)
            return activate(kernels, x, activation)

        return mock.patch.object(GpuKernels, "activate", faulty)

    match fault:
        case "mixed devices":
            return mock.patch.object(GpuKernels, "constant", lambda kernels, values: values.float())
        case "copy within a capture":
            return before_silu(lambda x: torch.ones(2).to(x.device, non_blocking=True))
        case "blocking copy in a step":
            return before_silu(lambda x: gpu.is_warm and x.cpu())
        case "late compile":
            return before_silu(lambda x: gpu.is_warm and activate(None, x.float(), Activation()))
        case "linker error":
            error = RuntimeError("ninja failed:\n/usr/bin/ld: cannot find -lcuda")
            return mock.patch.object(flashinfer_attention, "run_trial", side_effect=error)
        case "wrong GPU":
            return mock.patch.object(CudaDevice, "make_current", lambda device: None)
    return contextlib.nullcontext()


def batches_of_requests(config, adapter):
    """Yield batches whose steps have many sizes, and every feature that a step can have."""

    def request(length, seed=0, scoring=None, **settings):
        prompt = (seed + 1, *[0] * (length - 1))  # Every sampled token is 0, so drafts are right.
        params = replace(SAMPLED, **settings)
        uses_adapter = adapter if seed % 2 else ""
        return Request(prompt, b"", params, scoring=scoring, adapter=uses_adapter)

    yield [request(1, max_tokens=8, temperature=0)]
    yield [request(config.chunked_prefill_size + 17, seed=1, max_tokens=8, top_logprobs=2)]
    yield [request(40, seed=2, scoring=Scoring(start=0, targets=(0,) * 39, top_logprobs=1))]
    yield [request(16, seed=3, logit_bias=((5, 1.0),), min_tokens=2), request(33, seed=4)]
    yield [request(2, seed, max_tokens=2 + seed % 4) for seed in range(config.max_running_requests)]


def requests_with_images(tower):
    """Yield a request for each of some tiles that a tower takes."""
    for height, width in (1, 1), (3, 5), (4, 4), (6, 6), (11, 13), (16, 16):
        span = ImageSpan(bytes([height]), start=3, height=height, width=width)
        if tower.takes(span):
            yield Request((1,) * (span.end + 4), b"", SAMPLED, images=(span,))


async def serve(model, engine, adapter):
    """Run requests through an engine, and then pages through the host tier."""

    async def reply(request):
        events = asyncio.Queue()
        processor = LogitsProcessor(request, None) if needs_logits_processor(request) else None
        engine.submit(request, events.put_nowait, logits_processor=processor)
        while True:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            if event.finish:
                return

    async def supply_pixels():
        while engine.images:
            for key, want in engine.images.wants.items():
                tile = Tile(bytearray(want.num_bytes), scales=[1.0] * 3, offsets=[0.0] * 3)
                engine.post(engine.images.supply, key, tile)
            await asyncio.sleep(0.01)

    record_format = RecordFormat({}, model.pool[0].nbytes)
    host_cache = HostCache(model.pool, max_pages=4, store=None, record_format=record_format)
    gpu.is_warm = True
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        supplying = tasks.create_task(supply_pixels())
        for requests in batches_of_requests(model.config, adapter):
            await asyncio.gather(*map(reply, requests))
        if engine.images:
            await asyncio.gather(*map(reply, requests_with_images(model.tower)))
        supplying.cancel()
        running.cancel()
    await host_cache.stage([b"a", b"b"], pages=[1, 2])
    host_cache.keep(b"", [b"a", b"b"])
    loaded = await host_cache.load("host", b"", [b"a", b"b"], [3, 4], recompute_seconds=60)
    assert loaded.num_pages == 2


def run(settings):
    """Start a worker, or one rank of it, and serve. Return what there is to report."""
    adapter_folder = settings.pop("adapter", None)
    config = WorkerConfig(**settings, device="cuda", base_gpu_id=DEVICE.index)
    model = load_model(config)
    facts = {"attention": model.runner.kernels._attention.name}
    if config.rank:
        model.process_group.exit_after_rank_loss = lambda reason: sys.exit()
        gpu.is_warm = True
        with contextlib.suppress(SystemExit):
            follow(model.runners, model.process_group)
        return facts
    policy = decode_policy(model.config, arrival_order)
    engine = model.create_engine(policy, proposer=load_speculator(model, tokenizer=None))
    digest = ""
    if adapter_folder:
        adapter = read_adapter(Path(adapter_folder))
        model.runner.slots.load(adapter)
        digest = adapter.digest
        engine.adapters.add(digest)
    asyncio.run(serve(model, engine, digest))
    if model.process_group:
        for sends in model.process_group._unfinished_sends:
            for send in sends:
                send.wait()
    totals = engine.scheduler.table.totals
    return facts | {"drafted": totals.drafted_tokens, "encoded": totals.encoded_tokens}


def report_on(settings):
    gpu.reset()
    try:
        with planted(settings.pop("plant", None)), gpu.modes():
            facts = run(settings)
    except Exception:
        return {"faults": [traceback.format_exc()]}
    return facts | {
        "faults": sorted(gpu.faults),
        "replays": gpu.num_replays,
        "collectives": gpu.collectives,
    }


def main(scenarios, capability=None):
    if capability:
        gpu.capability = divmod(int(capability), 10)
    reports = {name: report_on(settings) for name, settings in json.loads(scenarios).items()}
    prebuilt = {spec.name for spec in flashinfer_build.module_specs(has_hopper=True)}
    result = {
        "reports": reports,
        "kernels": sorted({kernel.__name__ for kernel, _, _ in gpu.launches.values()}),
        "modules": sorted(gpu.flashinfer_modules),
        "modules_not_prebuilt": sorted(gpu.flashinfer_modules - prebuilt),
        "compiled": compile_all(gpu.launches.values(), int(capability)) if capability else [],
    }
    print(json.dumps(result), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
