"""The model runner, which turns a step's slices into a batch, runs the model on it, and samples."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.engine.executor import Output
from splitserve.engine.images.batch_rows import with_images
from splitserve.engine.logits_processor import RowEdits
from splitserve.engine.pooled_rows import PooledRows
from splitserve.engine.scheduling.encoder_cache import EncoderCache
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import StepInputs, adapters_of, to_batch, to_sampling
from splitserve.errors import SplitserveError, first_line
from splitserve.grammar.interface import num_mask_words
from splitserve.kernels.batch import MAX_STEPS_IN_FLIGHT, Limits
from splitserve.kernels.interface import Forward, Kernels
from splitserve.kernels.samples import NO_LOGIT_EDITS, NO_SAMPLES, Fence, LogitEdits
from splitserve.models.lora.slots import AdapterSlots
from splitserve.models.vision.decoder_inputs import ImageInputs
from splitserve.request import Score

logger = logging.getLogger(__name__)


class Vocabulary(NamedTuple):
    """What the columns of a runner's output stand for."""

    size: int
    num_real_ids: int  # The ids from here on are only padding, and are never sampled.
    # The token id of each column of the logits, for a draft model whose vocabulary differs.
    column_ids: torch.Tensor | None = None
    # An embedding model's hidden state, or a reranker's score, follows the logits in these columns.
    num_extra_columns: int = 0
    has_logits: bool = True  # Without them, the model cannot generate.


@dataclass(frozen=True)
class LaunchedStep:
    """A step that a `ModelRunner` has started, and whose outputs may not be ready."""

    fence: Fence
    num_top_logprobs: NDArray[np.int32]  # how many each output asked for
    failures: dict[int, SplitserveError]  # of logits processors, by the index of the output
    pooled_rows: PooledRows | None = None

    def is_done(self) -> bool:
        return self.fence.passed()

    def wait(self) -> list[Output]:
        samples = self.fence.wait()
        num_outputs = len(self.num_top_logprobs)
        tops: list[tuple[tuple[int, float], ...]] = [()] * num_outputs
        # Only the outputs that asked for top logprobs have a row of them.
        indices = np.flatnonzero(self.num_top_logprobs).tolist()
        top_rows = zip(samples.top_tokens.tolist(), samples.top_logprobs.tolist(), strict=True)
        for index, (top_tokens, top_logprobs) in zip(indices, top_rows, strict=False):
            top = tuple(zip(top_tokens, top_logprobs, strict=True))
            tops[index] = top[: self.num_top_logprobs[index]]
        scores: list[Output] = list(
            map(Score, samples.tokens.tolist(), samples.logprobs.tolist(), tops)
        )
        for index, error in self.failures.items():
            scores[index] = error
        if not self.pooled_rows:
            return scores
        # A model without logits has sampled nothing, and then all its outputs are pooled rows.
        return list((dict(enumerate(scores)) | self.pooled_rows.by_output()).values())


class ModelRunner:
    """Runs steps of one model on this rank. On a worker of one rank it is also the `Executor`."""

    max_steps_in_flight = MAX_STEPS_IN_FLIGHT

    def __init__(
        self,
        kernels: Kernels,
        forward: Forward,
        limits: Limits,
        vocabulary: Vocabulary,
        slots: AdapterSlots | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        self.images = images
        self.encoder_cache = EncoderCache()  # Rank 0's engine puts its own here.
        self.kernels = kernels
        self.limits = limits
        self.vocabulary = vocabulary
        self.slots = slots
        self.last_samples = NO_SAMPLES
        self._last_fence: Fence | None = None
        self._masks = np.zeros((limits.max_output_rows, num_mask_words(vocabulary.size)), np.int32)
        self.program = kernels.compile(forward, limits)

    def inputs_of(self, slices: Collection[Slice]) -> StepInputs:
        """Return the arrays of a step."""
        inputs = StepInputs(to_batch(slices), adapters_of(slices))
        if not self.images:
            return inputs
        return with_images(inputs, slices, self.images.spec, self.encoder_cache)

    def launch(self, slices: Collection[Slice], inputs: StepInputs | None = None) -> LaunchedStep:
        """Start a step's forward pass and sampling.

        Its input may include tokens that the step before sampled, which the host has not seen yet.
        A caller that already has `inputs_of(slices)` may pass them.
        """
        logits = self.forward(inputs or self.inputs_of(slices), self.last_samples.tokens)
        extra = logits
        if num_extra := self.vocabulary.num_extra_columns:
            extra = logits[:, -num_extra:]
            logits = logits[:, :-num_extra]
        pools = any(slice_.pooled_positions for slice_ in slices)
        pooled_rows = PooledRows(slices, logits, extra) if pools else None
        # Only rank 0 gets logits.
        sampling = to_sampling(slices if logits.shape[1] else (), self.vocabulary.num_real_ids)
        logits = self._index_by_token_id(logits)
        # This comes after the forward pass has started, so that a GPU works while masks are made.
        logit_edits, failures = self._run_logits_processors(slices)
        if len(sampling.noise_keys):
            self.last_samples = self.kernels.sample(logits, sampling, logit_edits)
        else:
            self.last_samples = NO_SAMPLES
        self._last_fence = self.kernels.fence(self.last_samples)
        return LaunchedStep(self._last_fence, sampling.top_logprobs, failures, pooled_rows)

    def forward(
        self, inputs: StepInputs, previous_tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Start the forward pass, and return its logits."""
        batch, adapters, image_rows = inputs
        if self.images and image_rows is not None:
            table = self.images.table
            image_rows = image_rows.view(-1, table.shape[1])
            table[: len(image_rows)] = image_rows
        if adapters:
            assert self.slots
            slot_of_adapter = self.slots.place(adapters)
            batch = batch._replace(adapters=slot_of_adapter[batch.adapters])
        return self.program(batch, previous_tokens)

    def drain(self) -> None:
        """Wait for all the work that has been started, including that of a launch that failed."""
        self.kernels.fence(NO_SAMPLES).wait()

    def _index_by_token_id(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits with a column for each token id, if a draft model's columns differ.

        Tokens that the draft model lacks get -inf.
        """
        if self.vocabulary.column_ids is None:
            return logits
        column_ids = self.vocabulary.column_ids.to(logits.device)
        self.vocabulary = self.vocabulary._replace(column_ids=column_ids)  # It is moved only once.
        full_logits = logits.new_full((len(logits), self.vocabulary.size), -torch.inf)
        return full_logits.index_copy_(1, column_ids, logits[:, : len(column_ids)])

    def _run_logits_processors(
        self, slices: Collection[Slice]
    ) -> tuple[LogitEdits, dict[int, SplitserveError]]:
        """Return the edits and masks for a step's rows of logits, and the rows that failed.

        An error is not raised, but becomes its row's output. So it ends only its own request, and
        an error within a draft counts only if the draft is accepted that far.
        """
        failures: dict[int, SplitserveError] = {}
        if not any(slice_.logits_processor for slice_ in slices):
            return NO_LOGIT_EDITS, failures
        edits_by_row: dict[int, RowEdits] = {}
        mask_rows: list[int] = []
        end_row = 0
        for slice_ in slices:
            end_row += slice_.num_outputs
            processor = slice_.logits_processor
            if not processor:
                continue
            last_tokens = self._tokens_before_samples(slice_)
            rows = count(end_row - len(last_tokens))
            lengths = slice_.sampled_positions
            try:
                for row, length, last_token in zip(rows, lengths, last_tokens, strict=False):
                    if processor.prepare(length, last_token, self._masks[len(mask_rows)]):
                        mask_rows.append(row)
                    if processor.edits.tokens:
                        edits_by_row[row] = processor.edits.copy()
            except SplitserveError as error:
                failures[row] = error
            except Exception as error:
                logger.exception("a grammar failed")
                failures[row] = SplitserveError(f"the grammar failed: {first_line(error)}")
        return _to_logit_edits(edits_by_row, mask_rows, self._masks[: len(mask_rows)]), failures

    def _tokens_before_samples(self, slice_: Slice) -> list[int]:
        """Return the token before each position that a slice samples.

        If the previous step is still sampling that token, this waits for it.
        """
        if slice_.num_draft_tokens or slice_.carried_from is None or self._last_fence is None:
            return slice_.tokens[-1 - slice_.num_draft_tokens :]
        return [int(self._last_fence.wait().tokens[slice_.carried_from])]


def _to_logit_edits(
    edits_by_row: dict[int, RowEdits], mask_rows: list[int], masks: NDArray[np.int32]
) -> LogitEdits:
    """Join the rows' edits into the flat arrays that the sampling kernel takes."""
    all_edits = edits_by_row.values()
    rows = np.array(list(edits_by_row), np.int32)
    num_edits_by_row = [len(edits.tokens) for edits in all_edits]
    tokens = bytearray().join(edits.tokens for edits in all_edits)
    scales = bytearray().join(edits.scales for edits in all_edits)
    offsets = bytearray().join(edits.offsets for edits in all_edits)
    return LogitEdits(
        edit_rows=np.repeat(rows, num_edits_by_row),
        edit_tokens=np.frombuffer(tokens, np.int32),
        edit_scales=np.frombuffer(scales, np.float32),
        edit_offsets=np.frombuffer(offsets, np.float32),
        mask_rows=np.array(mask_rows, np.int32),
        masks=masks,
    )
