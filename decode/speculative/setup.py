"""From a decode worker's settings to its speculator."""

import logging
import time
from functools import partial
from pathlib import Path

import torch

from splitserve.decode.speculative.cost_model import Cost
from splitserve.decode.speculative.draft_model import ModelDrafter, OwnPool
from splitserve.decode.speculative.lookups import Forced, Lookup, Ngram
from splitserve.decode.speculative.speculator import Speculator
from splitserve.engine.runner import Launcher, Runner
from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.startup.backends import choose_kernels, uses_triton
from splitserve.engine.startup.loading import LoadedModel, open_weights, warm_up, weight_code
from splitserve.errors import StartupError, first_line
from splitserve.kernels.interface import Forward, Kernels
from splitserve.models.decoder import Decoder, pool_shape
from splitserve.models.loading.loader import Loader
from splitserve.models.spec import load_spec
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import SamplingParams

logger = logging.getLogger(__name__)
_NGRAM_TOKENS, _MODEL_TOKENS = 15, 5
_GREEDY = SamplingParams(1, 0.0, 1.0, 0, 0, frozenset())
# A GPU's host cannot work ahead while there are drafts, so they must gain more than that loses.
_LEAST_GPU_GAIN = 1.15
_CPU_TRIAL_ROWS, _TRIAL_POSITION, _TRIALS, _TRIAL_SECONDS = 18, 2000, 5, 0.7


def load_speculator(model: LoadedModel, tokenizer: Tokenizer | None) -> Speculator | None:
    config = model.config
    lookups: list[Lookup] = []
    # A draft would leave a pipeline with one step in flight.
    if tokenizer and not config.disable_jump_forward and config.pp_size == 1:
        lookups.append(Forced(tokenizer))
    if config.speculative_algorithm == "NGRAM":
        lookups.append(Ngram(config.speculative_num_steps or _NGRAM_TOKENS))
    try:
        drafter = _drafter(model, tokenizer, config.speculative_num_steps or _MODEL_TOKENS)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory for the drafter: {first_line(error)}") from error
    if not lookups and not drafter:
        return None
    cost = None if config.disable_adaptive_speculation else _measure(model, model.launcher)
    logger.debug("a step costs %s, and the drafter's %s", cost, drafter and drafter.cost)
    least_gain = _LEAST_GPU_GAIN if uses_triton(config) else 1.0
    return Speculator(lookups, drafter, config.score_budget, cost, least_gain)


def _drafter(model: LoadedModel, tokenizer: Tokenizer | None, steps: int) -> ModelDrafter | None:
    config = model.config
    if head := model.head:
        forwards = head.forwards(steps)
        made = {
            forward: _runner(model, model.runner.kernels, partial(forward, model.pool), head.ids)
            for forward in dict.fromkeys(forwards)
        }
        runners = [made[forward] for forward in forwards]
        return ModelDrafter(runners, _measure(model, runners[0]), model.spec.vocabulary)
    if not config.speculative_draft_model_path:
        return None
    stored = config.load_format != "dummy"
    folder = checkpoint.fetch(config.speculative_draft_model_path, weights=stored)
    _check_tokens(folder, tokenizer)
    spec = load_spec(folder)
    weights = open_weights(config, folder, spec)
    kernels = choose_kernels(config, spec, weights.dtype)
    decoder = Decoder(Loader(spec, weights, kernels, weight_code(config, spec)), model.context)
    kv_dtype = weights.dtype if config.kv_cache_dtype == "auto" and uses_triton(config) else None
    shape = pool_shape(spec, len(model.pool), config.page_size)
    forward = partial(decoder.forward, kernels.pool(shape, kv_dtype or model.pool.dtype))
    shared = torch.arange(min(spec.vocabulary, model.spec.vocabulary))
    ids = None if spec.vocabulary == model.spec.vocabulary else shared
    runner = _runner(model, kernels, forward, ids)
    cost = _measure(model, runner)
    return ModelDrafter([runner] * steps, cost, spec.vocabulary, OwnPool(config.page_size))


def _runner(
    model: LoadedModel, kernels: Kernels, forward: Forward, ids: torch.Tensor | None
) -> Runner:
    vocabulary = model.runner.vocabulary._replace(column_ids=ids)
    return warm_up(model.config, Runner(kernels, forward, model.runner.limits, vocabulary))


def _check_tokens(folder: Path, tokenizer: Tokenizer | None) -> None:
    if tokenizer and checkpoint.vocabulary_files(folder):
        theirs = Tokenizer(folder)
        some = range(0, min(theirs.size, tokenizer.size), 16)
        # Models of one family may differ in a few special tokens.
        if sum(theirs.token_bytes(n) != tokenizer.token_bytes(n) for n in some) > len(some) / 20:
            raise StartupError("--speculative-draft-model-path has another tokenizer than --model")


def _measure(model: LoadedModel, runner: Launcher) -> Cost:
    """Writes to page 0. A GPU needs many rows to show what one costs."""
    limits, on_gpu = model.runner.limits, model.config.device == "cuda"
    wanted = max(2, limits.sequences) if on_gpu else _CPU_TRIAL_ROWS
    many = min(wanted, limits.outputs, limits.context)
    few = max(1, many // 3)
    far = min(_TRIAL_POSITION, limits.context - few)

    def seconds(rows: int, start: int) -> float:
        pages, began = [0] * -(-(start + rows) // model.config.page_size), time.perf_counter()
        runner.launch([Slice([0] * rows, start, pages, _GREEDY, drafted=rows - 1)]).wait()
        return time.perf_counter() - began

    trials: list[list[float]] = []
    while len(trials) < _TRIALS and sum(map(sum, trials)) < _TRIAL_SECONDS:
        trials.append([seconds(*shape) for shape in ((1, 0), (few, 0), (many, 0), (few, far))])
    alone, of_few, of_many, of_far = map(min, zip(*trials, strict=True))
    row = min(alone, max(alone / 1000, (of_many - of_few) / max(1, many - few)))
    return Cost(of_few - few * row, row, max(0, of_far - of_few) / max(1, few * far), alone)
