"""Adds to a step's batch what its sequences' images change in it."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.engine.scheduling.encoder_cache import EncoderCache
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import StepInputs
from splitserve.kernels.batch import NO_ROW, NUM_ROPE_AXES
from splitserve.models.vision.spec import VisionSpec
from splitserve.request import ImageSpan


def with_images(
    inputs: StepInputs, slices: Collection[Slice], spec: VisionSpec, cache: EncoderCache
) -> StepInputs:
    """Return the inputs of these slices with their images' rows and positions."""
    batch = inputs.batch
    first_rows = zip(slices, batch.row_starts.tolist(), strict=False)
    with_spans = [(slice_, first_row) for slice_, first_row in first_rows if slice_.images]
    if not with_spans:
        return inputs
    if spec.mrope_sections:
        positions = batch.positions[:, None].repeat(NUM_ROPE_AXES, axis=1)
        for slice_, first_row in with_spans:
            _shift_for_mrope(positions[first_row : first_row + len(slice_.tokens)], slice_)
        batch = batch._replace(rope_positions=positions.ravel())

    table_rows = np.full_like(batch.positions, NO_ROW)
    last_keys = batch.positions.copy()
    outputs: list[torch.Tensor] = []
    for slice_, first_row in with_spans:
        for span in _spans_within(slice_):
            start = max(span.start, slice_.start)
            end = min(span.end, slice_.end)
            rows = slice(first_row + start - slice_.start, first_row + end - slice_.start)
            table_rows[rows] = np.arange(end - start) + sum(map(len, outputs))
            last_keys[rows] = end - 1
            outputs.append(cache.use(span.key)[start - span.start : end - span.start])
    if not outputs:
        return inputs._replace(batch=batch)
    if spec.lookup_token is not None:
        batch.tokens[table_rows != NO_ROW] = spec.lookup_token
    batch = batch._replace(table_rows=table_rows, last_keys=last_keys)
    return inputs._replace(batch=batch, image_rows=torch.cat(outputs))


def _spans_within(slice_: Slice) -> Sequence[ImageSpan]:
    return [span for span in slice_.images if span.start < slice_.end and span.end > slice_.start]


def _shift_for_mrope(positions: NDArray[np.int32], slice_: Slice) -> None:
    """Turn a slice's `[row, axis]` places in the sequence into M-RoPE's positions, in place.

    A tile's tokens all have the time of its first, and count their rows and columns from there.
    The text after it goes on from its longer side.
    """
    for span in slice_.images:
        start = max(0, span.start - slice_.start)
        end = max(0, span.end - slice_.start)
        if len(within := positions[start:end]):
            numbers = np.arange(len(within), dtype=np.int32) + (slice_.start + start - span.start)
            within -= numbers[:, None]
            within[:, 1] += numbers // span.width
            within[:, 2] += numbers % span.width
        positions[end:] -= span.num_tokens - max(span.height, span.width)
