"""Lays out a step's slices as the arrays that the kernels take. This runs for every token."""

import struct
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from splitserve.engine.scheduling.slice import PageTable, Slice, new_page_table
from splitserve.kernels.batch import NO_ADAPTER, Batch
from splitserve.kernels.samples import Sampling
from splitserve.request import SamplingParams

_SEED_AND_POSITION = struct.Struct(">QQ")
_GREEDY = SamplingParams(
    max_tokens=1, temperature=0, top_p=1, top_k=0, seed=0, end_tokens=frozenset()
)


class StepInputs(NamedTuple):
    """All that a rank needs to run a step."""

    batch: Batch
    adapters: list[str]  # the digests that `batch.adapters` has the indices of
    image_rows: torch.Tensor | None = None  # what `batch.table_rows` has the indices of


def adapters_of(slices: Collection[Slice]) -> list[str]:
    """Return the digests of the slices' adapters, each once, in the order of first use."""
    return list(dict.fromkeys([slice_.adapter for slice_ in slices if slice_.adapter]))


def to_batch(slices: Collection[Slice]) -> Batch:
    """Lay out slices as a batch, with a row for each token.

    Each entry of the batch's `adapters` is an index into `adapters_of(slices)`.
    `ModelRunner.forward` maps those indices to LoRA slots.
    """
    adapter_indices = {digest: index for index, digest in enumerate(adapters_of(slices))}
    tokens: list[int] = []
    row_starts = [0]
    output_rows: list[int] = []
    carried_rows: list[int] = []
    carried_from: list[int] = []
    for slice_ in slices:
        first_row = len(tokens)
        tokens += slice_.tokens
        row_starts.append(len(tokens))
        if slice_.is_plain_decode:
            output_rows.append(first_row)
        else:
            offset = first_row - slice_.start
            output_rows += (position + offset for position in slice_.output_positions)
        if slice_.carried_from is not None:
            carried_rows.append(first_row)
            carried_from.append(slice_.carried_from)

    page_tables = [slice_.page_table for slice_ in slices]
    first_rows = np.array(row_starts, np.int32)
    sequences = np.arange(len(slices), dtype=np.int32).repeat(first_rows[1:] - first_rows[:-1])
    first_positions = np.array([slice_.start for slice_ in slices], np.int32)
    rows_in_sequence = np.arange(len(tokens), dtype=np.int32) - first_rows[sequences]
    adapters = [adapter_indices.get(slice_.adapter, NO_ADAPTER) for slice_ in slices]
    batch = Batch(
        tokens=np.array(tokens, np.int32),
        positions=first_positions[sequences] + rows_in_sequence,
        sequences=sequences,
        row_starts=first_rows,
        page_starts=np.array([0, *accumulate(map(len, page_tables))], np.int32),
        pages=_joined(page_tables),
        output_rows=np.array(output_rows, np.int32),
        carried_rows=np.array(carried_rows, np.int32),
        carried_from=np.array(carried_from, np.int32),
        adapters=np.array(adapters, np.int32)[sequences],
    )
    state_tables = [slice_.state_table for slice_ in slices if slice_.state_table]
    if not state_tables:
        return batch
    num_drafted = np.array([slice_.num_draft_tokens for slice_ in slices], np.int32)
    return batch._replace(
        state_pages=_joined(state_tables), draft_starts=first_rows[1:] - num_drafted
    )


def _joined(tables: "list[PageTable | list[int]]") -> NDArray[np.int32]:
    arrays = [new_page_table(table) if isinstance(table, list) else table for table in tables]
    return np.frombuffer(bytearray().join(arrays), np.int32)


def to_sampling(slices: Collection[Slice], num_real_ids: int) -> Sampling:
    """Return the sampling settings for each position of the slices whose logits are needed."""
    params_by_row: list[SamplingParams] = []
    noise_keys: list[int] = []
    target_by_row: dict[int, int] = {}
    for slice_ in slices:
        if scoring := slice_.scoring:
            target_by_row.update(enumerate(scoring.targets, start=len(noise_keys)))
            greedy = replace(_GREEDY, top_logprobs=scoring.top_logprobs)
            params_by_row += [greedy] * len(scoring.targets)
            noise_keys += [0] * len(scoring.targets)
        if params := slice_.sampling_params:
            for position in slice_.sampled_positions if slice_.num_draft_tokens else [slice_.end]:
                params_by_row.append(params)
                noise_keys.append(noise_key(params.seed, position))
        elif pooled := slice_.pooled_positions:  # Every row of logits is sampled, if only in vain.
            params_by_row += [_GREEDY] * len(pooled)
            noise_keys += [0] * len(pooled)

    first_ids = np.zeros(len(noise_keys), np.int32)
    end_ids = np.full(len(noise_keys), num_real_ids, np.int32)
    for row, target in target_by_row.items():
        # Sampling is limited to the token to score, so it returns that token's logprob.
        first_ids[row] = target
        end_ids[row] = target + 1
    return Sampling(
        temperature=np.array([params.temperature for params in params_by_row], np.float32),
        top_k=np.array([params.top_k for params in params_by_row], np.int32),
        top_p=np.array([params.top_p for params in params_by_row], np.float32),
        min_p=np.array([params.min_p for params in params_by_row], np.float32),
        noise_keys=np.array(noise_keys, np.int64),
        first_ids=first_ids,
        end_ids=end_ids,
        top_logprobs=np.array([params.top_logprobs for params in params_by_row], np.int32),
    )


def noise_key(seed: int, position: int) -> int:
    """Return the 63-bit key that seeds the random draw of the token at a position.

    It depends on the request's seed and the position alone, so batching and preemption cannot
    change a token.
    """
    return xxhash.xxh3_64_intdigest(_SEED_AND_POSITION.pack(seed, position)) >> 1
