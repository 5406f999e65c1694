"""Loads a worker's model, gives it a KV pool, and warms it up."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from functools import partial

import torch

from splitserve.common.rates import Rates
from splitserve.config import WorkerConfig
from splitserve.engine.core import EngineCore
from splitserve.engine.executor import Executor
from splitserve.engine.images.queue import ImageQueue
from splitserve.engine.parallel.executor import DistributedExecutor
from splitserve.engine.parallel.process_group import ProcessGroup
from splitserve.engine.runner import ModelRunner, Vocabulary
from splitserve.engine.scheduling.encoder_cache import EncoderCache
from splitserve.engine.scheduling.fill import Filler
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import DraftProposer, Scheduler
from splitserve.engine.scheduling.state_pool import StatePool
from splitserve.engine.scheduling.state_tracker import StateTracker
from splitserve.engine.startup import identity, sizing, trials, vision
from splitserve.engine.startup.backends import choose_kernels, choose_kv_dtype
from splitserve.engine.startup.weights import (
    check_quantization,
    online_quant_format,
    open_weights,
    scales_kv,
)
from splitserve.errors import StartupError, first_line
from splitserve.kernels.batch import Limits
from splitserve.kernels.interface import Forward
from splitserve.models.config import load_spec
from splitserve.models.decoder import Decoder
from splitserve.models.draft_heads.interface import DraftHead
from splitserve.models.draft_heads.loading import ALGORITHMS, HeadCheckpoint, OwnHead
from splitserve.models.fetch import fetch_served_model, fetch_tokenizer
from splitserve.models.loading.loader import Loader
from splitserve.models.lora.slots import AdapterSlots
from splitserve.models.page_layout import PageLayout, Pools
from splitserve.models.shard import Shard
from splitserve.models.spec import ModelSpec
from splitserve.models.vision.decoder_inputs import ImageInputs
from splitserve.models.vision.spec import VisionSpec
from splitserve.models.vision.tower import VisionTower

_MAX_CPU_TRIAL_TOKENS = 64
_PIXEL_TIMEOUTS = 6  # of a transfer. A gateway may have to decode a file before it sends a tile.


@dataclass(frozen=True)
class LoadedModel:
    """One rank's share of a model, warm and ready to run steps."""

    config: WorkerConfig  # with a `chunked_prefill_size` of -1 replaced by the context length
    spec: ModelSpec
    context_length: int  # the context length that is served
    runner: ModelRunner  # runs a step on this rank
    executor: Executor  # runs a step on all ranks
    pools: Pools
    layout: PageLayout  # of a page of each pool
    draft_head: DraftHead | None
    head_runner: ModelRunner | None  # runs the draft head on this rank, if all ranks must run it
    fingerprint: dict[str, str]
    shard: Shard
    process_group: ProcessGroup | None  # None if the worker has one rank
    tower: VisionTower | None  # Only rank 0 has it.

    @property
    def pool(self) -> torch.Tensor:
        """The KV pool, indexed by page."""
        return self.pools.pages

    @property
    def runners(self) -> list[ModelRunner]:
        """The programs that rank 0 may ask the other ranks to run."""
        return [self.runner, self.head_runner] if self.head_runner else [self.runner]

    def compute_seconds_per_page(self) -> float:
        """Measure how many seconds it takes to prefill one page.

        The result is a lower bound, since it times a prompt's first pages, which are the cheapest.
        This writes to page 0, so call it before the engine starts.
        """
        page_size = self.config.page_size
        num_tokens = min(self.config.chunked_prefill_size, self.context_length)
        if self.config.device != "cuda":
            num_tokens = min(num_tokens, _MAX_CPU_TRIAL_TOKENS)
        chunk = trials.dummy_slice(num_tokens, page_size)
        seconds = min(trials.time_step(self.executor, chunk) for _ in range(2))
        # The stages of a pipeline work on several chunks at once.
        return seconds / num_tokens * page_size / self.shard.pp_size

    def measure_rates(self) -> Rates:
        """Return a first guess at a step's cost. It writes to page 0, as the method above does."""
        page_size = self.config.page_size
        num_tokens = min(self.config.chunked_prefill_size, self.context_length)
        if self.config.device != "cuda":
            num_tokens = min(num_tokens, page_size)
        one_seconds = trials.time_step(self.executor, trials.dummy_slice(1, page_size))
        many_seconds = trials.time_step(self.executor, trials.dummy_slice(num_tokens, page_size))
        # Memory's time hides that of a few tokens, and noise must not make them look free.
        added_seconds = max(many_seconds - one_seconds, many_seconds / 2)
        return Rates.guess(step=min(one_seconds, many_seconds), token=added_seconds / num_tokens)

    def create_engine(
        self,
        policy: Policy,
        filler: Filler | None = None,
        proposer: DraftProposer | None = None,
        rates: Rates | None = None,
    ) -> EngineCore:
        """Return an engine for this model, with an empty cache. It has yet to be run."""
        page_size = self.config.page_size
        num_pages = len(self.pool)
        reuse = self.config.radix_cache
        cache = RadixCache(
            num_pages, page_size, reuse=reuse, on_discard=partial(self._on_discard, self.pool)
        )
        states = None
        if rule := sizing.state_rule(self.layout):
            on_discard = partial(self._on_discard, self.pools.states)
            state_pool = StatePool(len(self.pools.states), reuse=reuse, on_discard=on_discard)
            states = StateTracker(replace(rule, has_two_way_tiles=self._is_two_way), state_pool)
        scheduler = Scheduler(
            cache=cache,
            policy=policy,
            filler=filler,
            clock=time.monotonic,
            proposer=proposer,
            states=states,
            rates=rates,
        )
        return EngineCore(
            scheduler=scheduler,
            executor=self.executor,
            max_length=min(self.context_length, num_pages * page_size),
            vocabulary=self.runner.vocabulary,
            images=self._create_image_queue(scheduler),
        )

    @property
    def _is_two_way(self) -> bool:
        return bool(self.tower and self.tower.spec.two_way)

    def _create_image_queue(self, scheduler: Scheduler) -> ImageQueue | None:
        """Give the scheduler and the runner an encoder cache, and return what fills it."""
        if not self.tower:
            return None
        capacity = vision.cache_tokens(self.config, self.tower.spec)
        scheduler.table.images = EncoderCache(capacity, is_two_way=self._is_two_way)
        self.runner.encoder_cache = scheduler.table.images
        return ImageQueue(
            self.tower,
            scheduler,
            pixel_seconds=_PIXEL_TIMEOUTS * self.config.transfer_timeout,
            reuse=self.config.radix_cache,
            adapting_tower=self.runner.slots.adapting_tower if self.runner.slots else set(),
        )

    def _on_discard(self, pool: torch.Tensor, page: int) -> None:
        """Fill a freed page with NaNs if `poison_freed_pages` is set, to expose use after free."""
        if self.config.poison_freed_pages:
            values = pool[page]
            values.fill_(math.nan)
            values.view(-1)[0].item()  # Wait, or on a GPU the NaNs could land on a later transfer.


def load_model(config: WorkerConfig, tokenizer_size: int | None = None) -> LoadedModel:
    """Load this rank's share of a model, or raise `StartupError`.

    Token ids from `tokenizer_size` on are never sampled. All of a worker's ranks must call this
    at the same time, because they meet here and run the trial steps together.
    """
    torch.set_num_threads(1)  # The kernels' own threads have the cores.
    folder = fetch_served_model(config, weights=config.load_format != "dummy")
    spec = load_spec(folder, config.hf_overrides)
    tokenizer_folder = fetch_tokenizer(config, folder)
    check_quantization(config, spec)
    context = config.context_length or spec.max_position_embeddings
    if context > spec.max_position_embeddings:
        raise StartupError(
            f"--context-length {context} exceeds the model's {spec.max_position_embeddings} tokens"
        )
    if config.chunked_prefill_size == -1:
        config = replace(config, chunked_prefill_size=context)

    shard = Shard(
        rank=config.rank, tp_size=config.tp_size, pp_size=config.pp_size, ep_size=config.ep_size
    )
    shard.check(spec)
    process_group = ProcessGroup(config, shard, spec.vocab_size) if config.num_ranks > 1 else None
    weights = open_weights(config, folder, spec)
    num_real_ids = min(spec.vocab_size, tokenizer_size or spec.vocab_size)
    with process_group.fatal_on_error() if process_group else contextlib.nullcontext():
        try:
            kernels = choose_kernels(config, spec, weights.dtype)
            loader = Loader(
                spec=spec,
                weights=weights,
                kernels=kernels,
                context=context,
                quant_format=online_quant_format(config, spec),
                scales_kv=scales_kv(config, spec),
                shard=shard,
            )
            return _build_model(
                config,
                loader,
                vocabulary=Vocabulary(spec.vocab_size, num_real_ids),
                vision_spec=vision.find_vision(config, folder, loader),
                base_fingerprint=identity.base_fingerprint(
                    config, tokenizer_folder, loader, process_group
                ),
                process_group=process_group,
            )
        except torch.OutOfMemoryError as error:
            message = f"too little memory on the GPU: {first_line(error)[:200]}"
            raise StartupError(message) from error


def _build_model(
    config: WorkerConfig,
    loader: Loader,
    *,
    vocabulary: Vocabulary,
    vision_spec: VisionSpec | None,
    base_fingerprint: dict[str, str],
    process_group: ProcessGroup | None,
) -> LoadedModel:
    """Read the weights, size and allocate the pool, and warm up."""
    spec = loader.spec
    kernels = loader.kernels
    context = loader.context
    dtype = loader.weights.dtype
    kv_dtype = choose_kv_dtype(config, dtype)
    max_prompt_rows = config.chunked_prefill_size + vision.unbroken_tokens(vision_spec, context)
    limits = Limits(
        max_rows=max_prompt_rows + config.max_running_requests,
        max_sequences=config.max_running_requests,
        context_length=context,
        max_scored_rows=config.score_budget,
    )
    head_files = _find_draft_head(config, spec)
    extra_components = head_files.components(config.page_size, kv_dtype) if head_files else []
    layout = PageLayout(spec, config.page_size, kv_dtype, loader.shard, extra_components)
    drafter = sizing.drafter_bytes(config, dtype, kv_dtype)
    page_bytes = layout.pages.page_bytes + drafter.per_page

    tower_spec = vision_spec if config.rank == 0 else None
    later_bytes = drafter.weights + (int(config.encoder_cache_size * 1e9) if tower_spec else 0)

    # Host memory is checked before the weights are read, and a GPU's is measured afterwards.
    if config.device != "cuda":
        model_bytes = sizing.weight_bytes(config, spec, dtype) // config.workers_sharing_weights
        model_bytes += sizing.adapter_bytes(config, spec, dtype)
        model_bytes //= config.num_ranks
        if tower_spec:
            model_bytes += vision.tower_bytes(tower_spec, dtype) // config.workers_sharing_weights
        budget = sizing.host_budget(config, later_bytes + model_bytes, context)
        sizes = sizing.pool_sizes(config, budget, layout, page_bytes, context)

    slots = None
    if config.serves_adapters:
        slots = AdapterSlots(spec, kernels, dtype, config.max_loras_per_batch, config.max_lora_rank)
    images = ImageInputs(kernels, spec, vision_spec, max_prompt_rows) if vision_spec else None
    tower = vision.load_tower(config, loader, tower_spec) if tower_spec else None
    decoder = Decoder(replace(loader, adapter_slots=slots), layout, process_group, images)
    if not decoder.has_logits and (
        config.speculative_algorithm or config.speculative_draft_model_path
    ):
        raise StartupError("--speculative-algorithm needs a model that generates, with an LM head")
    vocabulary = vocabulary._replace(
        num_extra_columns=spec.num_pooled_columns, has_logits=decoder.has_logits
    )
    head, head_name = head_files.load(decoder) if head_files else (None, None)

    def new_runner(forward: Forward) -> ModelRunner:
        return ModelRunner(
            kernels=kernels,
            forward=forward,
            limits=limits,
            vocabulary=vocabulary,
            slots=slots,
            images=images,
        )

    if config.device == "cuda":
        trial_pools = layout.allocate(kernels, num_pages=1, num_state_pages=1)
        trial_runner = new_runner(partial(decoder.forward, trial_pools, observer=head))
        trials.run_smallest_step(trial_runner, config.page_size)
        torch.cuda.empty_cache()  # Quantizing and tuning have left memory that no step needs.
        trials.run_largest_step(trial_runner, config.page_size)
        budget = sizing.gpu_budget(config, later_bytes)
        sizes = sizing.pool_sizes(config, budget, layout, page_bytes, context)
    # One page table serves all ranks, so their pools must be equally long.
    sizes_by_rank = process_group.all_gather_json(sizes) if process_group else [sizes]
    num_pages, num_state_pages = map(min, zip(*sizes_by_rank, strict=True))
    if num_state_pages:
        num_state_pages += vision.extra_state_pages(vision_spec, context, config.page_size)

    pools = layout.allocate(kernels, num_pages, num_state_pages)
    runner = new_runner(partial(decoder.forward, pools, observer=head))
    trials.warm_up(config, runner)
    if images:
        trials.run_image_step(runner, config.page_size)
    if tower:
        tower.warm_up()
    head_runner = None
    if head and process_group:
        head_runner = new_runner(partial(head.forwards(1)[0], pools))
        trials.warm_up(config, head_runner)
    return LoadedModel(
        config=config,
        spec=spec,
        context_length=context,
        runner=runner,
        executor=DistributedExecutor(runner, process_group) if process_group else runner,
        pools=pools,
        layout=layout,
        draft_head=head,
        head_runner=head_runner,
        fingerprint=identity.with_draft_head(base_fingerprint, head_name),
        shard=loader.shard,
        process_group=process_group,
        tower=tower,
    )


def _find_draft_head(config: WorkerConfig, spec: ModelSpec) -> HeadCheckpoint | OwnHead | None:
    """Return what the draft head is loaded from, if the worker has one."""
    algorithm = config.speculative_algorithm or ""
    if algorithm == "NEXTN":
        return OwnHead(spec)
    if algorithm not in ALGORITHMS:
        return None
    return HeadCheckpoint(algorithm, config.speculative_draft_model_path or "", spec)
