"""From a worker's settings to a warm model with its pool."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

import torch

from splitserve.config import WorkerConfig
from splitserve.engine.core import EngineCore
from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.parallel.process_group import ProcessGroup
from splitserve.engine.parallel.steps import Leader
from splitserve.engine.runner import Launcher, Runner, Vocabulary
from splitserve.engine.scheduling.fill import Filler
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Drafting, Scheduler
from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.startup.backends import choose_kernels, choose_kv_dtype, uses_triton
from splitserve.engine.startup.sizing import (
    adapter_bytes,
    drafter_bytes,
    gpu_budget,
    host_budget,
    pool_pages,
    weight_bytes,
)
from splitserve.errors import StartupError, first_line
from splitserve.kernels.interface import Limits
from splitserve.kernels.quantized import QuantFormat
from splitserve.models import draft_heads
from splitserve.models.decoder import Decoder, pool_shape
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import RandomWeights, StoredWeights, Weights
from splitserve.models.lora.slots import AdapterSlots
from splitserve.models.shard import Shard
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.pretrained import checkpoint, fingerprint
from splitserve.request import Request, SamplingParams, Scoring

if TYPE_CHECKING:
    from splitserve.kernels.gpu.program import GpuProgram

_CPU_TRIAL_TOKENS = 64
_ALIKE_IN_RANKS = (
    "tp_size", "pp_size", "ep_size", "context_length", "max_running_requests", "deterministic",
    "chunked_prefill_size", "disable_cuda_graph", "serves_adapters", "max_loras_per_batch",
    "enable_hierarchical_cache",
)  # fmt: skip
_ANY_SAMPLING = SamplingParams(1, 1.0, 1.0, 0, 0, frozenset(), min_tokens=1, top_logprobs=1)


@dataclass(frozen=True)
class LoadedModel:
    config: WorkerConfig
    spec: ModelSpec
    context: int
    runner: Runner  # of this rank
    launcher: Launcher  # of all ranks
    pool: torch.Tensor
    head: draft_heads.DraftHead | None
    fingerprint: dict[str, str]
    shard: Shard
    process_group: ProcessGroup | None

    def compute_seconds_per_page(self) -> float:
        """At the start of a prompt, where it is least. Writes to page 0."""
        size = self.config.page_size
        length = min(self.config.chunked_prefill_size, self.context)
        if self.config.device != "cuda":
            length = min(length, _CPU_TRIAL_TOKENS)

        def seconds() -> float:
            began = time.perf_counter()
            self.launcher.launch([Slice([0] * length, 0, [0] * -(-length // size), None)]).wait()
            return time.perf_counter() - began

        # Stages work on several chunks at once.
        return min(seconds(), seconds()) / length * size / self.shard.pp

    def engine(
        self, policy: Policy, filler: Filler | None = None, drafting: Drafting | None = None
    ) -> EngineCore:
        config, pool = self.config, self.pool
        cache = RadixCache(
            len(pool),
            config.page_size,
            reuse=config.radix_cache,
            on_discard=lambda page: _poison(pool[page]) if config.poison_freed_pages else None,
        )
        scheduler = Scheduler(cache, policy, filler, time.monotonic, drafting)
        max_length = min(self.context, len(pool) * config.page_size)
        return EngineCore(scheduler, self.launcher, max_length, self.spec.vocabulary)


def load_model(config: WorkerConfig, tokenizer_size: int | None = None) -> LoadedModel:
    torch.set_num_threads(1)  # The kernels' own threads have the cores.
    folder = checkpoint.fetch(config.model, weights=config.load_format != "dummy")
    spec = load_spec(folder)
    _check_quantization(config, spec)
    context = config.context_length or spec.context
    if context > spec.context:
        raise StartupError(f"--context-length {context} exceeds the model's {spec.context} tokens")
    if config.chunked_prefill_size == -1:
        config = replace(config, chunked_prefill_size=context)
    shard = Shard(config.rank, config.tp_size, config.pp_size, config.ep_size)
    shard.check(spec)
    process_group = ProcessGroup(config, shard, spec.vocabulary) if config.ranks > 1 else None
    weights = open_weights(config, folder, spec)
    real_ids = min(spec.vocabulary, tokenizer_size or spec.vocabulary)
    with process_group.fatal_on_error() if process_group else contextlib.nullcontext():
        try:
            kernels = choose_kernels(config, spec, weights.dtype)
            loader = Loader(spec, weights, kernels, weight_code(config, spec), shard)
            identity = _identity(config, folder, loader, process_group)
            model = _build(
                config, loader, context, Vocabulary(spec.vocabulary, real_ids), process_group
            )
        except torch.OutOfMemoryError as error:
            message = f"too little memory on the GPU: {first_line(error)[:200]}"
            raise StartupError(message) from error
    return replace(model, fingerprint=identity | model.fingerprint)


def _identity(
    config: WorkerConfig, folder: Path, loader: Loader, process_group: ProcessGroup | None
) -> dict[str, str]:
    """Each machine's first rank reads the weights for their digest, and all ranks must agree."""
    spec, weights = loader.spec, loader.weights
    identity = {
        **fingerprint.of_model(folder, spec.digest()),
        "dtype": str(weights.dtype),
        "quantization": str(None if spec.packing else config.quantization),
        "kv_cache_dtype": str(choose_kv_dtype(config, weights.dtype)),
        "page_size": str(config.page_size),
        "kernels": loader.kernels.variant,
    }
    if config.rank % (config.ranks // config.nnodes) == 0:
        identity["weights"] = weights.digest()
    if not process_group:
        return identity
    flags = {f"--{name.replace('_', '-')}": str(getattr(config, name)) for name in _ALIKE_IN_RANKS}
    first, *others = process_group.share(identity | flags)
    for rank, other in enumerate(others, 1):
        if mismatch := fingerprint.difference(other, first):
            raise StartupError(f"rank {rank} does not match rank 0: {mismatch}")
    return identity | {"weights": first["weights"]}


def open_weights(config: WorkerConfig, folder: Path, spec: ModelSpec) -> Weights:
    dtype = None if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.load_format == "dummy":
        if spec.packing:
            raise StartupError(
                f"--load-format dummy cannot make {spec.packing.method} weights:"
                " give it the unquantized model, with --quantization int8, int4 or fp8"
            )
        device = f"cuda:{config.base_gpu_id}" if config.device == "cuda" else "cpu"
        return RandomWeights(dtype or torch.bfloat16, torch.device(device))
    return StoredWeights(checkpoint.weight_files(folder), dtype, spec.packing)


def weight_code(config: WorkerConfig, spec: ModelSpec) -> QuantFormat | None:
    """What a model's weights are quantized to as they load."""
    if spec.packing or config.quantization not in get_args(QuantFormat):
        return None
    return cast(QuantFormat, config.quantization)


def warm_up(config: WorkerConfig, runner: Runner) -> Runner:
    """Compile all its kernels, so that no request waits."""
    for logits_processor in (None, _any_logits_processor()):
        runner.launch([Slice([0], 0, [0], _ANY_SAMPLING, logits_processor=logits_processor)]).wait()
    # A stage's sends and receives are not captured.
    if uses_triton(config) and not config.disable_cuda_graph and config.pp_size == 1:
        cast("GpuProgram", runner.program).capture_graphs()
    return runner


def _check_quantization(config: WorkerConfig, spec: ModelSpec) -> None:
    asked, stored = config.quantization, spec.packing and spec.packing.method
    if asked and asked != stored and not weight_code(config, spec):
        problem = f"is already quantized, with {stored}" if stored else "was not published so"
        raise StartupError(f"--quantization {asked}: the checkpoint {problem}")


def _build(
    config: WorkerConfig,
    loader: Loader,
    context: int,
    vocabulary: Vocabulary,
    process_group: ProcessGroup | None,
) -> LoadedModel:
    """Every rank runs this, and so they take its trial steps together."""
    spec, dtype, kernels = loader.spec, loader.weights.dtype, loader.kernels
    kv_dtype, sequences = choose_kv_dtype(config, dtype), config.max_running_requests
    one_page = pool_shape(spec, 1, config.page_size, loader.shard)
    more_layers = draft_heads.extra_layers(config.speculative_algorithm, spec, kv_dtype)
    one_page = one_page._replace(layers=one_page.layers + more_layers)
    limits = Limits(
        config.chunked_prefill_size + sequences, sequences, context, config.score_budget
    )
    reserved, page_bytes = (0, 0) if config.rank else drafter_bytes(config, dtype, kv_dtype)
    page_bytes += math.prod(one_page) * kv_dtype.itemsize
    if config.device != "cuda":
        own = weight_bytes(config, spec, dtype) + adapter_bytes(config, spec, dtype)
        budget = host_budget(config, reserved + own // config.ranks, context)
        pages = pool_pages(config, budget, page_bytes)
    slots = None
    if config.serves_adapters:
        slots = AdapterSlots(spec, kernels, dtype, config.max_loras_per_batch, config.max_lora_rank)
    decoder = Decoder(replace(loader, slots=slots), context, process_group)
    head, head_name = _load_head(config, decoder, dtype)

    def runner_on(pool: torch.Tensor) -> Runner:
        forward = partial(decoder.forward, pool, observer=head)
        return Runner(kernels, forward, limits, vocabulary, slots)

    if config.device == "cuda":
        trial = runner_on(kernels.pool(one_page, kv_dtype))
        trial.launch(_largest_step(limits, config.page_size)).wait()
        pages = pool_pages(config, gpu_budget(config, reserved), page_bytes)
    pages = min(process_group.share(pages)) if process_group else pages
    pool = kernels.pool(one_page._replace(pages=pages), kv_dtype)
    runner = warm_up(config, runner_on(pool))
    launcher, identity = (
        Leader(runner, process_group) if process_group else runner,
        {"drafting_head": head_name},
    )
    return LoadedModel(
        config, spec, context, runner, launcher, pool, head, identity, loader.shard, process_group
    )


def _load_head(
    config: WorkerConfig, target: Decoder, dtype: torch.dtype
) -> tuple[draft_heads.DraftHead | None, str]:
    """Pages carry what a head makes of their tokens, so its name is part of the fingerprint."""
    algorithm = config.speculative_algorithm or ""
    if algorithm not in draft_heads.ALGORITHMS:
        return None, "none"
    file = checkpoint.fetch_head(config.speculative_draft_model_path or "")
    weights = StoredWeights([file], dtype)
    head = draft_heads.load_head(algorithm, file.parent, weights, target)
    return head, f"{algorithm} {weights.digest()}"


def _any_logits_processor(length: int = 1) -> LogitsProcessor:
    params = replace(_ANY_SAMPLING, logit_bias=((0, 1.0),))
    return LogitsProcessor(Request((0,) * length, b"", params), None)


def _largest_step(limits: Limits, page_size: int) -> list[Slice]:
    length = min(limits.context, limits.rows // limits.sequences)
    pages, logits_processor = [0] * -(-length // page_size), _any_logits_processor(length)
    slices, unscored = [], limits.scored
    for _ in range(limits.sequences):
        scoring = Scoring(0, (0,) * unscored, 1).between(0, length - 1)
        slices.append(Slice([0] * length, 0, pages, _ANY_SAMPLING, None, logits_processor, scoring))
        unscored -= len(scoring.targets) if scoring else 0
    return slices


def _poison(page: torch.Tensor) -> None:
    page.fill_(math.nan)
    page.view(-1)[0].item()  # Wait, or on a GPU the poison could land on a later transfer.
