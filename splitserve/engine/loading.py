"""From a worker's settings to a warm model with its pool."""

import math
import time
from dataclasses import dataclass, replace

import torch

from splitserve import checkpoint, fingerprint
from splitserve.cache import RadixCache
from splitserve.config import WorkerConfig
from splitserve.cores import Cores
from splitserve.engine.fill import Filler
from splitserve.engine.loop import Engine
from splitserve.engine.policy import Policy
from splitserve.engine.runner import Runner
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Slice
from splitserve.engine.sizing import pool_pages
from splitserve.errors import StartupError
from splitserve.host import core_count
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.interface import Limits
from splitserve.models.decoder import Decoder, pool_shape
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.models.weights import Weights
from splitserve.request import Params


@dataclass(frozen=True)
class LoadedModel:
    config: WorkerConfig
    spec: ModelSpec
    context: int
    runner: Runner
    pool: torch.Tensor
    fingerprint: dict[str, str]

    def engine(self, policy: Policy, filler: Filler | None = None) -> Engine:
        config, pool = self.config, self.pool
        cache = RadixCache(
            len(pool),
            config.page_size,
            reuse=config.radix_cache,
            on_discard=lambda page: config.poison_freed_pages and pool[page].fill_(math.nan),
        )
        scheduler = Scheduler(cache, policy, filler, time.monotonic)
        max_length = min(self.context, len(pool) * config.page_size)
        return Engine(scheduler, self.runner, max_length, self.spec.vocabulary)


def load_model(config: WorkerConfig) -> LoadedModel:
    torch.set_num_threads(1)  # The kernels' own threads have the cores.
    folder = checkpoint.fetch(config.model, weights=True)
    spec, files = load_spec(folder), checkpoint.weight_files(folder)
    context = config.context_length or spec.context
    if context > spec.context:
        raise StartupError(f"--context-length {context} exceeds the model's {spec.context} tokens")
    if config.chunked_prefill_size == -1:
        config = replace(config, chunked_prefill_size=context)
    weights = Weights(files, None if config.dtype == "auto" else getattr(torch, config.dtype))
    kv_dtype = getattr(
        torch, "float16" if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    )
    page_bytes = math.prod(pool_shape(spec, 1, config.page_size)) * kv_dtype.itemsize
    pages = pool_pages(config, weights.size_bytes, page_bytes, context)

    kernels = CpuKernels(_cores(config))
    pool = kernels.pool(pool_shape(spec, pages, config.page_size), kv_dtype)
    sequences = config.max_running_requests
    limits = Limits(config.chunked_prefill_size + sequences, sequences, context)
    runner = Runner(Decoder(spec, weights, kernels, context), kernels, pool, limits)
    # Compile the kernels, or load them from the cache, before any request waits for that.
    runner.launch([Slice([0], 0, [0], Params(1, 1.0, 1.0, 0, 0, frozenset()))])()
    identity = {
        **fingerprint.of_model(folder, spec.digest()),
        "weights": checkpoint.digest(files),
        "dtype": str(weights.dtype),
        "kv_cache_dtype": str(kv_dtype),
        "page_size": str(config.page_size),
        "kernels": kernels.variant,
    }
    return LoadedModel(config, spec, context, runner, pool, identity)


def _cores(config: WorkerConfig) -> Cores:
    first, _, table = (config.shared_cores or "0").partition(":")
    return Cores(range(int(first), int(first) + (config.threads or core_count())), table)
