"""Runs a step's slices through the model, and samples."""

import logging
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from splitserve.engine.sequence import Slice
from splitserve.engine.steering import Edits
from splitserve.errors import SplitserveError, first_line
from splitserve.grammar.interface import mask_words
from splitserve.kernels.interface import (
    NO_SAMPLES,
    NO_STEERING,
    Batch,
    Fence,
    Kernels,
    Limits,
    Sampling,
    Steering,
)
from splitserve.models.decoder import Decoder
from splitserve.request import Score

logger = logging.getLogger(__name__)


class _Draw(NamedTuple):
    """One row of a `Sampling`."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise_key: int
    first_id: int
    end_id: int
    top_logprobs: int


@dataclass(frozen=True)
class Launch:
    """A step that has been started."""

    fence: Fence
    top_logprobs: list[int]  # for each output
    failures: dict[int, SplitserveError]  # by output

    def wait(self) -> list[Score | SplitserveError]:
        samples = self.fence.wait()
        tokens, logprobs = samples.tokens.tolist(), samples.logprobs.tolist()
        ranked = zip(samples.top_tokens.tolist(), samples.top_logprobs.tolist(), strict=True)
        tops = (
            tuple(zip(*next(ranked), strict=True))[:count] if count else ()
            for count in self.top_logprobs
        )
        scores = map(Score, tokens, logprobs, tops)
        return [self.failures.get(index, score) for index, score in enumerate(scores)]


class Runner:
    def __init__(
        self, model: Decoder, kernels: Kernels, pool: torch.Tensor, limits: Limits, real_ids: int
    ) -> None:
        """Ids from `real_ids` on only pad the model's vocabulary, and are never sampled."""
        self._kernels, self._real_ids = kernels, real_ids
        self._samples = NO_SAMPLES
        self._fence: Fence | None = None
        self._masks = np.zeros((limits.sequences, mask_words(model.spec.vocabulary)), np.int32)
        self.program = kernels.compile(partial(model.forward, pool), limits)

    def launch(self, slices: Collection[Slice]) -> Launch:
        """Start a step. It may use the samples of the one before, which the host has not seen."""
        logits = self.program(to_batch(slices), self._samples.tokens)
        draws = [draw for part in slices for draw in self._draws(part)]
        # After the forward pass has been started, so that a GPU works while masks are made.
        steering, failures = self._steer(slices)
        self._samples = (
            self._kernels.sample(logits, Sampling.of(draws), steering) if draws else NO_SAMPLES
        )
        self._fence = self._kernels.fence(self._samples)
        return Launch(self._fence, [draw.top_logprobs for draw in draws], failures)

    def drain(self) -> None:
        """Wait for whatever a launch that failed had already queued."""
        self._kernels.fence(NO_SAMPLES).wait()

    def _draws(self, part: Slice) -> Iterator[_Draw]:
        if scoring := part.scoring:  # To score a token is to draw from it alone.
            for token in scoring.targets:
                yield _Draw(0, 0, 1, 0, 0, token, token + 1, scoring.top_logprobs)
        if how := part.sample:
            cuts, key = (how.top_k, how.top_p, how.min_p), noise_key(how.seed, part.end)
            yield _Draw(how.temperature, *cuts, key, 0, self._real_ids, how.top_logprobs)

    def _steer(self, slices: Collection[Slice]) -> tuple[Steering, dict[int, SplitserveError]]:
        """A steerer that fails ends its own request, and no other."""
        failures: dict[int, SplitserveError] = {}
        if not any(part.steerer for part in slices):
            return NO_STEERING, failures
        edits: dict[int, Edits] = {}
        masked: list[int] = []
        ends = accumulate(len(part.output_positions) for part in slices)
        for end, part in zip(ends, slices, strict=True):
            if not (steerer := part.steerer):
                continue
            last_token, began = self._last_token(part), time.thread_time()
            try:
                steerer.patience.check()
                steerer.advance(part.end, last_token)
                if steerer.masks:
                    steerer.write_mask(self._masks[len(masked)])
                    masked.append(end - 1)
                if steerer.edits.tokens:
                    edits[end - 1] = steerer.edits
                steerer.patience.spend(time.thread_time() - began)
            except SplitserveError as error:
                failures[end - 1] = error
            except Exception as error:
                logger.exception("a grammar failed")
                failures[end - 1] = SplitserveError(f"the grammar failed: {first_line(error)}")
        return _to_steering(edits, masked, self._masks[: len(masked)]), failures

    def _last_token(self, part: Slice) -> int:
        if part.carry is None or self._fence is None:
            return part.tokens[-1]
        return int(self._fence.wait().tokens[part.carry])


def to_batch(slices: Collection[Slice]) -> Batch:
    row_starts = [0, *accumulate(len(part.tokens) for part in slices)]
    placed = list(zip(row_starts, slices, strict=False))
    carried = [(row, part.carry) for row, part in placed if part.carry is not None]
    columns = (
        chain.from_iterable(part.tokens for part in slices),
        chain.from_iterable(range(part.start, part.end) for part in slices),
        chain.from_iterable([index] * len(part.tokens) for index, part in enumerate(slices)),
        row_starts,
        [0, *accumulate(len(part.pages) for part in slices)],
        chain.from_iterable(part.pages for part in slices),
        [row + at - part.start for row, part in placed for at in part.output_positions],
        [row for row, _ in carried],
        [source for _, source in carried],
    )
    return Batch(*(np.fromiter(column, np.int32) for column in columns))


def noise_key(seed: int, position: int) -> int:
    """Noise depends on the seed and the position alone, so no schedule can change a token."""
    return xxhash.xxh3_64_intdigest(seed.to_bytes(8) + position.to_bytes(8)) >> 1


def _to_steering(edits: dict[int, Edits], masked: list[int], masks: np.ndarray) -> Steering:
    each = edits.values()
    return Steering(
        np.repeat(np.array(list(edits), np.int32), [len(own.tokens) for own in each]),
        np.frombuffer(bytearray().join(own.tokens for own in each), np.int32),
        np.frombuffer(bytearray().join(own.scales for own in each), np.float32),
        np.frombuffer(bytearray().join(own.offsets for own in each), np.float32),
        np.array(masked, np.int32),
        masks,
    )
