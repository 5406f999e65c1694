"""Steps on dummy tokens, which compile a model's kernels and measure its time and memory.

They all write to page 0, so they may run only before the engine starts.
"""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from splitserve.common.arithmetic import ceil_div
from splitserve.config import WorkerConfig
from splitserve.engine.executor import Executor
from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.runner import ModelRunner
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.backends import uses_triton
from splitserve.request import Request, SamplingParams, Scoring

if TYPE_CHECKING:
    from splitserve.kernels.gpu.program import GpuProgram

# These need a random draw, a mask and top logprobs, so that those kernels run too.
_TRIAL_SAMPLING = SamplingParams(
    max_tokens=1,
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    seed=0,
    end_tokens=frozenset(),
    min_tokens=1,
    top_logprobs=1,
)


def dummy_slice(
    num_tokens: int, page_size: int, *, start: int = 0, sample: SamplingParams | None = None
) -> Slice:
    """Return a slice in which every token is token 0 and every page is page 0."""
    num_pages = ceil_div(start + num_tokens, page_size)
    return Slice(
        tokens=[0] * num_tokens,
        start=start,
        page_table=[0] * num_pages,
        sampling_params=sample,
        state_table=[0] * num_pages,
    )


def time_step(executor: Executor, slice_: Slice) -> float:
    """Run a step of one slice, and return how many seconds it took."""
    start_time = time.perf_counter()
    executor.launch([slice_]).wait()
    return time.perf_counter() - start_time


def warm_up(config: WorkerConfig, runner: ModelRunner) -> None:
    """Compile all a runner's kernels and capture its CUDA graphs, so that no request waits."""
    run_smallest_step(runner, config.page_size)
    if uses_triton(config) and not config.disable_cuda_graph:
        cast("GpuProgram", runner.program).capture_graphs()


def run_smallest_step(runner: ModelRunner, page_size: int) -> None:
    """Run one token with and without logit edits, which compiles and tunes the kernels."""
    slice_ = dummy_slice(1, page_size, sample=_TRIAL_SAMPLING)
    runner.launch([slice_]).wait()
    runner.launch([replace(slice_, logits_processor=_trial_logits_processor(1))]).wait()


def run_image_step(runner: ModelRunner, page_size: int) -> None:
    """Run one row of an image, for which a GPU may need other kernels than for text."""
    assert runner.images
    slices = [dummy_slice(1, page_size, sample=_TRIAL_SAMPLING)]
    inputs = runner.inputs_of(slices)
    first = np.zeros(1, np.int32)
    batch = inputs.batch._replace(table_rows=first, last_keys=first)
    image_rows = torch.zeros_like(runner.images.table[:1])
    runner.launch(slices, inputs._replace(batch=batch, image_rows=image_rows)).wait()


def run_largest_step(runner: ModelRunner, page_size: int) -> None:
    """Run the largest step that a runner's limits allow, so that its memory can be measured."""
    limits = runner.limits
    length = min(limits.context_length, limits.max_rows // limits.max_sequences)
    slice_ = dummy_slice(length, page_size, sample=_TRIAL_SAMPLING)
    slice_ = replace(slice_, logits_processor=_trial_logits_processor(length))
    slices = []
    score_budget = limits.max_scored_rows
    for _ in range(limits.max_sequences):
        scoring = Scoring(start=0, targets=(0,) * score_budget, top_logprobs=1)
        slice_scoring = scoring.between(0, length - 1)
        slices.append(replace(slice_, scoring=slice_scoring))
        if slice_scoring:
            score_budget -= len(slice_scoring.targets)
    runner.launch(slices).wait()


def _trial_logits_processor(prompt_length: int) -> LogitsProcessor:
    """Return a logits processor with a logit bias and a mask, so that the kernels for both run."""
    params = replace(_TRIAL_SAMPLING, logit_bias=((0, 1.0),))
    request = Request(prompt=(0,) * prompt_length, namespace=b"", params=params)
    return LogitsProcessor(request, matcher=None)
