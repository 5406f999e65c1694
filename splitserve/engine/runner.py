"""Runs a step's slices through the model, and samples."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, count
from typing import NamedTuple, Protocol

import numpy as np
import torch
import xxhash

from splitserve.engine.logits_processor import RowEdits
from splitserve.engine.scheduling.sequence import Slice
from splitserve.errors import SplitserveError, first_line
from splitserve.grammar.interface import mask_words
from splitserve.kernels.interface import (
    MAX_STEPS_IN_FLIGHT,
    NO_LOGIT_EDITS,
    NO_SAMPLES,
    Batch,
    Fence,
    Forward,
    Kernels,
    Limits,
    LogitEdits,
    Sampling,
)
from splitserve.models.lora.slots import AdapterSlots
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


class Pending(Protocol):
    def passed(self) -> bool: ...

    def wait(self) -> list[Score | SplitserveError]:
        """An output for each position that asked."""


class Launcher(Protocol):
    """What the engine runs its steps on."""

    depth: int  # how many may be in flight

    def launch(self, slices: Collection[Slice]) -> Pending: ...

    def drain(self) -> None: ...


@dataclass(frozen=True)
class Launch:
    """A step that has been started."""

    fence: Fence
    top_logprobs: list[int]  # for each output
    failures: dict[int, SplitserveError]  # by output

    def passed(self) -> bool:
        return self.fence.passed()

    def wait(self) -> list[Score | SplitserveError]:
        samples = self.fence.wait()
        tokens, logprobs = samples.tokens.tolist(), samples.logprobs.tolist()
        ranked = zip(samples.top_tokens.tolist(), samples.top_logprobs.tolist(), strict=True)
        tops = (
            tuple(zip(*next(ranked), strict=True))[:most] if most else ()
            for most in self.top_logprobs
        )
        scores = map(Score, tokens, logprobs, tops)
        return [self.failures.get(index, score) for index, score in enumerate(scores)]


class Vocabulary(NamedTuple):
    size: int
    real_ids: int  # The ids from here on are only padding, and are never sampled.
    column_ids: torch.Tensor | None = None  # the token of each logit, for a drafter that differs


class Runner:
    depth = MAX_STEPS_IN_FLIGHT

    def __init__(
        self,
        kernels: Kernels,
        forward: Forward,
        limits: Limits,
        vocabulary: Vocabulary,
        slots: AdapterSlots | None = None,
    ) -> None:
        self.slots = slots
        self.kernels, self.limits, self.vocabulary = kernels, limits, vocabulary
        self._samples = NO_SAMPLES
        self._fence: Fence | None = None
        self._masks = np.zeros((limits.outputs, mask_words(vocabulary.size)), np.int32)
        self.program = kernels.compile(forward, limits)

    def launch(self, slices: Collection[Slice]) -> Launch:
        """Start a step. It may use the samples of the one before, which the host has not seen."""
        logits = self.forward(to_batch(slices), adapters_of(slices), self._samples.tokens)
        logits, has_logits = self._by_token(logits), logits.shape[1]  # Only rank 0 has any.
        draws = [draw for part in slices if has_logits for draw in self._draws(part)]
        # After the forward pass has been started, so that a GPU works while masks are made.
        logit_edits, failures = self._steer(slices)
        self._samples = (
            self.kernels.sample(logits, Sampling.of(draws), logit_edits) if draws else NO_SAMPLES
        )
        self._fence = self.kernels.fence(self._samples)
        return Launch(self._fence, [draw.top_logprobs for draw in draws], failures)

    def forward(
        self, batch: Batch, adapters: list[str], previous: torch.Tensor | None = None
    ) -> torch.Tensor:
        if adapters:
            assert self.slots
            batch = batch._replace(adapters=self.slots.place(adapters)[batch.adapters])
        return self.program(batch, previous)

    def drain(self) -> None:
        """Wait for whatever a launch that failed had already queued."""
        self.kernels.fence(NO_SAMPLES).wait()

    def _draws(self, part: Slice) -> Iterator[_Draw]:
        if scoring := part.scoring:  # To score a token is to draw from it alone.
            for token in scoring.targets:
                yield _Draw(0, 0, 1, 0, 0, token, token + 1, scoring.top_logprobs)
        if how := part.sample:
            cuts, ids = (how.top_k, how.top_p, how.min_p), (0, self.vocabulary.real_ids)
            for length in part.lengths_at_samples:
                key = noise_key(how.seed, length)
                yield _Draw(how.temperature, *cuts, key, *ids, how.top_logprobs)

    def _by_token(self, logits: torch.Tensor) -> torch.Tensor:
        if (ids := self.vocabulary.column_ids) is None:
            return logits
        self.vocabulary = self.vocabulary._replace(column_ids=(ids := ids.to(logits.device)))
        every = logits.new_full((len(logits), self.vocabulary.size), -torch.inf)
        return every.index_copy_(1, ids, logits[:, : len(ids)])

    def _steer(self, slices: Collection[Slice]) -> tuple[LogitEdits, dict[int, SplitserveError]]:
        """A steerer that fails ends its own request, and only if a draft is right that far."""
        failures: dict[int, SplitserveError] = {}
        if not any(part.logits_processor for part in slices):
            return NO_LOGIT_EDITS, failures
        edits: dict[int, RowEdits] = {}
        masked: list[int] = []
        ends = accumulate(len(part.output_positions) for part in slices)
        for end, part in zip(ends, slices, strict=True):
            if not (logits_processor := part.logits_processor):
                continue
            tokens = part.tokens[-1 - part.drafted :] if part.drafted else [self._last_token(part)]
            try:
                for row, length, token in zip(
                    count(end - len(tokens)), part.lengths_at_samples, tokens
                ):
                    if logits_processor.prepare(length, token, self._masks[len(masked)]):
                        masked.append(row)
                    if logits_processor.edits.tokens:
                        edits[row] = logits_processor.edits.copy()
            except SplitserveError as error:
                failures[row] = error
            except Exception as error:
                logger.exception("a grammar failed")
                failures[row] = SplitserveError(f"the grammar failed: {first_line(error)}")
        return _to_logit_edits(edits, masked, self._masks[: len(masked)]), failures

    def _last_token(self, part: Slice) -> int:
        if part.carry is None or self._fence is None:
            return part.tokens[-1]
        return int(self._fence.wait().tokens[part.carry])


def adapters_of(slices: Collection[Slice]) -> list[str]:
    return list(dict.fromkeys(part.adapter for part in slices if part.adapter))


def to_batch(slices: Collection[Slice]) -> Batch:
    """In place of slots, its `adapters` are places in `adapters_of` the slices."""
    adapters = {name: index for index, name in enumerate(["", *adapters_of(slices)], -1)}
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
        chain.from_iterable([adapters[part.adapter]] * len(part.tokens) for part in slices),
    )
    return Batch(*(np.fromiter(column, np.int32) for column in columns))


def noise_key(seed: int, position: int) -> int:
    """Noise depends on the seed and the position alone, so no schedule can change a token."""
    return xxhash.xxh3_64_intdigest(seed.to_bytes(8) + position.to_bytes(8)) >> 1


def _to_logit_edits(edits: dict[int, RowEdits], masked: list[int], masks: np.ndarray) -> LogitEdits:
    each = edits.values()
    return LogitEdits(
        np.repeat(np.array(list(edits), np.int32), [len(own.tokens) for own in each]),
        np.frombuffer(bytearray().join(own.tokens for own in each), np.int32),
        np.frombuffer(bytearray().join(own.scales for own in each), np.float32),
        np.frombuffer(bytearray().join(own.offsets for own in each), np.float32),
        np.array(masked, np.int32),
        masks,
    )
