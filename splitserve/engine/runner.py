"""Runs a step's slices through the model, and samples."""

from collections.abc import Collection
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
import xxhash

from splitserve.engine.sequence import Slice
from splitserve.engine.step import Sampled
from splitserve.kernels.interface import NO_SAMPLES, Batch, Fence, Kernels, Limits, Sampling
from splitserve.models.decoder import Decoder


class Runner:
    def __init__(
        self, model: Decoder, kernels: Kernels, pool: torch.Tensor, limits: Limits
    ) -> None:
        self._kernels, self._samples = kernels, NO_SAMPLES
        self.program = kernels.compile(partial(model.forward, pool), limits)

    def launch(self, slices: Collection[Slice]) -> Fence:
        """Start a step. It may use the samples of the one before, which the host has not seen."""
        logits = self.program(to_batch(slices), self._samples.tokens)
        self._samples = (
            self._kernels.sample(logits, _to_sampling(slices)) if len(logits) else NO_SAMPLES
        )
        return self._kernels.fence(self._samples)

    def drain(self) -> None:
        """Wait for whatever a launch that failed had already queued."""
        self._kernels.fence(NO_SAMPLES).wait()


def wait_for_samples(fence: Fence) -> list[Sampled]:
    tokens, logprobs = fence.wait()
    return list(map(Sampled, tokens.tolist(), logprobs.tolist()))


def to_batch(slices: Collection[Slice]) -> Batch:
    row_starts = [0, *accumulate(len(part.tokens) for part in slices)]
    last_rows = [(end - 1, part) for end, part in zip(row_starts[1:], slices, strict=True)]
    carried = [(row, part.carry) for row, part in last_rows if part.carry is not None]
    columns = (
        chain.from_iterable(part.tokens for part in slices),
        chain.from_iterable(range(part.start, part.end) for part in slices),
        chain.from_iterable([index] * len(part.tokens) for index, part in enumerate(slices)),
        row_starts,
        [0, *accumulate(len(part.pages) for part in slices)],
        chain.from_iterable(part.pages for part in slices),
        [row for row, part in last_rows if part.sample],
        [row for row, _ in carried],
        [source for _, source in carried],
    )
    return Batch(*(np.fromiter(column, np.int32) for column in columns))


def noise_key(seed: int, position: int) -> int:
    """Noise depends on the seed and the position alone, so no schedule can change a token."""
    return xxhash.xxh3_64_intdigest(seed.to_bytes(8) + position.to_bytes(8)) >> 1


def _to_sampling(slices: Collection[Slice]) -> Sampling:
    draws = [(part.sample, part.end) for part in slices if part.sample]
    return Sampling(
        np.array([params.temperature for params, _ in draws], np.float32),
        np.array([params.top_k for params, _ in draws], np.int32),
        np.array([params.top_p for params, _ in draws], np.float32),
        np.array([noise_key(params.seed, position) for params, position in draws], np.int64),
    )
