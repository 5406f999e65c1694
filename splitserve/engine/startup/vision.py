"""Decides whether a worker sees, and works out what that takes."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from splitserve.common.arithmetic import ceil_div
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.state_tracker import UNPROMISED_SHARE
from splitserve.engine.startup.backends import choose_kv_dtype
from splitserve.models.config import load_vision_spec
from splitserve.models.loading.loader import Loader
from splitserve.models.vision.spec import VisionSpec
from splitserve.models.vision.tower import VisionTower

# A tower is narrower than a decoder, so a slice of it may have more rows than a chunk.
_SLICE_ROWS_PER_CHUNK_TOKEN = 2
_MAX_SLICE_ROWS = 8192
_FLOAT_BYTES = 4


def find_vision(config: WorkerConfig, folder: Path, loader: Loader) -> VisionSpec | None:
    """Return the spec of the tower that a worker is to load, if there is one."""
    if config.language_only or not loader.weights.has_tower():
        return None
    return load_vision_spec(folder, config.hf_overrides)


def load_tower(config: WorkerConfig, loader: Loader, spec: VisionSpec) -> VisionTower:
    """Load a tower, which rank 0 holds whole."""
    kv_dtype = choose_kv_dtype(config, loader.weights.dtype)
    if kv_dtype.itemsize == 1:  # Its keys are not kept, so fewer bits would save nothing.
        kv_dtype = choose_kv_dtype(replace(config, kv_cache_dtype="auto"), loader.weights.dtype)
    num_rows = min(_MAX_SLICE_ROWS, _SLICE_ROWS_PER_CHUNK_TOKEN * config.chunked_prefill_size)
    return VisionTower(
        loader, spec, max_slice_rows=num_rows, page_size=config.page_size, kv_dtype=kv_dtype
    )


def unbroken_tokens(spec: VisionSpec | None, context: int) -> int:
    """Return the most tokens that a step must take beyond its budget, since they see each other."""
    return min(spec.max_tile_tokens, context) if spec and spec.two_way else 0


def extra_state_pages(spec: VisionSpec | None, context: int, page_size: int) -> int:
    """Return how much larger a state pool must be, to hold such tokens beside a window."""
    return math.ceil(ceil_div(unbroken_tokens(spec, context), page_size) / (1 - UNPROMISED_SHARE))


def tower_bytes(spec: VisionSpec, dtype: torch.dtype) -> int:
    """Estimate the memory of a tower's weights."""
    connectors = [spec.connector, *(connector for _, connector in spec.deepstack)]
    num_parameters = spec.num_layers * spec.layer_parameters
    return (num_parameters + sum(map(spec.connector_parameters, connectors))) * dtype.itemsize


def cache_tokens(config: WorkerConfig, spec: VisionSpec) -> int:
    """Return how many tokens' outputs --encoder-cache-size holds."""
    return int(config.encoder_cache_size * 1e9) // (_FLOAT_BYTES * spec.output_width)
