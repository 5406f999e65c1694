"""The copying of a step's arrays to the device.

The arrays lie side by side in one buffer, so one copy moves them all. Their addresses on the device
never change, which lets a CUDA graph read each new batch where it read the last.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.batch import (
    MAX_STEPS_IN_FLIGHT,
    NO_ADAPTER,
    NO_STATE_PAGE,
    NUM_ROPE_AXES,
    Batch,
    Limits,
)
from splitserve.kernels.gpu.device import Device
from splitserve.kernels.gpu.stage_links import StageLinks
from splitserve.kernels.operands import Attention

_ALIGNMENT_BYTES = 16

_Tensors: TypeAlias = dict[str, torch.Tensor]


class ArraySpec(NamedTuple):
    """The greatest length of an array that is copied to the device, and its type there."""

    capacity: int
    dtype: torch.dtype


class _Slot:
    """The part of a buffer that holds one array."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._last_view = tensor

    @cached_property
    def as_numpy(self) -> NDArray[Any]:
        return self._tensor.numpy()

    def first(self, length: int) -> torch.Tensor:
        """Return a view of the first values. Slicing is slow, and most lengths seldom change."""
        if self._last_view.numel() != length:
            self._last_view = self._tensor[:length]
        return self._last_view


class ArrayStager:
    """A buffer on the device for a fixed set of named arrays.

    Each copy covers the buffer from its start to the end of the last array's data. So the largest
    array should come last, where its unused capacity is not copied.
    """

    def __init__(self, device: Device, specs: Mapping[str, ArraySpec]) -> None:
        self._specs = specs
        self._byte_offsets: dict[str, int] = {}
        num_bytes = 0
        for name, spec in specs.items():
            self._byte_offsets[name] = num_bytes
            array_bytes = spec.capacity * spec.dtype.itemsize
            num_bytes += ceil_div(array_bytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._device_buffer = torch.zeros(num_bytes, dtype=torch.uint8, device=device.torch_device)
        self._device_slots = self._slots(self._device_buffer)
        # A copy is only queued, so its source must stay as it is until its step has ended.
        buffers = [device.pinned_zeros(num_bytes, torch.uint8) for _ in range(MAX_STEPS_IN_FLIGHT)]
        self._host_buffers = itertools.cycle([(buffer, self._slots(buffer)) for buffer in buffers])

    def stage(self, arrays: Mapping[str, NDArray[Any]]) -> tuple[_Tensors, _Tensors]:
        """Queue a copy of the arrays to the device.

        Return two dictionaries of them by name: the tensors on the device, and those on the host.
        """
        host_buffer, host_slots = next(self._host_buffers)
        used_bytes = 0
        on_device = {}
        on_host = {}
        for name, array in arrays.items():
            length = len(array)
            host_array = host_slots[name].as_numpy
            host_array[:length] = array
            used_bytes = max(used_bytes, self._byte_offsets[name] + length * host_array.itemsize)
            on_device[name] = self._device_slots[name].first(length)
            on_host[name] = host_slots[name].first(length)
        self._device_buffer[:used_bytes].copy_(host_buffer[:used_bytes], non_blocking=True)
        return on_device, on_host

    def _slots(self, buffer: torch.Tensor) -> dict[str, _Slot]:
        """Cut a buffer of bytes into the arrays, each at its full capacity."""
        slots = {}
        for name, spec in self._specs.items():
            start = self._byte_offsets[name]
            end = start + spec.capacity * spec.dtype.itemsize
            slots[name] = _Slot(buffer[start:end].view(spec.dtype))
        return slots


class StagedStates(NamedTuple):
    """What the layers of the state pool need of a batch.

    A slice is a sequence as the scheduler gave it, before `one_sequence_per_row`.
    """

    row_slices: torch.Tensor  # [row]: the slice that it is in
    slice_starts: torch.Tensor  # [slice + 1]: its first row. Those that pad a batch have no rows.
    draft_starts: torch.Tensor  # [slice]
    pages: torch.Tensor  # the state page for each of the batch's pages


@dataclass(frozen=True)
class StagedBatch:
    """A `Batch` on the device. The fields without a comment are described in `Batch`."""

    tokens: torch.Tensor
    positions: torch.Tensor
    sequences: torch.Tensor
    row_starts: torch.Tensor
    page_starts: torch.Tensor
    output_rows: torch.Tensor
    carried_rows: torch.Tensor
    carried_from: torch.Tensor
    adapters: torch.Tensor
    pages: torch.Tensor
    rope_positions: torch.Tensor  # It is never empty.
    # Only a batch with images' rows has these two, and no graph runs such a batch.
    table_rows: torch.Tensor | None
    last_keys: torch.Tensor | None
    num_real_rows: torch.Tensor  # one number: the rows after these are padding, and store nothing
    last_page_lengths: torch.Tensor  # [sequence]: the tokens in its last page, for FlashInfer
    host: Mapping[str, torch.Tensor]  # the same arrays in pinned memory, by name
    decode_only: bool  # whether it has one row for each sequence, and is padded to a graph's size
    stage_links: StageLinks | None  # set for the passes that a graph is made from
    states: StagedStates | None  # set if the batch has state pages

    def pages_of(self, layer: Attention) -> torch.Tensor:
        """Return the page tables for the pool that a layer is in."""
        return self.states.pages if layer.in_state_pool and self.states else self.pages


class BatchStager:
    """A buffer on the device for any `Batch` within a program's limits."""

    def __init__(self, device: Device, limits: Limits, page_size: int) -> None:
        self.page_size = page_size
        self._device = device
        max_pages = limits.max_sequences * ceil_div(limits.context_length, page_size)
        per_row = ArraySpec(max(limits.max_rows, limits.max_sequences), torch.int32)
        per_sequence = ArraySpec(limits.max_sequences + 1, torch.int32)
        specs = {
            "tokens": per_row,
            "positions": per_row,
            "sequences": per_row,
            "output_rows": per_row,
            "adapters": per_row,
            "rope_positions": per_row._replace(capacity=NUM_ROPE_AXES * per_row.capacity),
            "row_starts": per_sequence,
            "page_starts": per_sequence,
            "last_page_lengths": per_sequence,
            "carried_rows": per_sequence,
            "carried_from": per_sequence,
            "num_real_rows": per_sequence,
            "pages": ArraySpec(max_pages, torch.int32),
        }
        self._stager = ArrayStager(device, specs)
        state_specs = (per_row, per_sequence, per_sequence, specs["pages"])
        self._state_stager = ArrayStager(
            device, dict(zip(StagedStates._fields, state_specs, strict=True))
        )

    def stage(self, batch: Batch, graph_size: int | None = None) -> StagedBatch:
        """Queue a copy of a batch to the device.

        With a `graph_size`, each row becomes a sequence, and there are that many.
        """
        given = batch
        if not len(batch.rope_positions):
            batch = batch._replace(rope_positions=batch.positions.repeat(NUM_ROPE_AXES))
        if graph_size:
            batch = _pad(one_sequence_per_row(batch, self.page_size), graph_size)
        last_positions = batch.positions[batch.row_starts[1:] - 1]
        arrays = {
            **batch._asdict(),
            "num_real_rows": np.array([len(given.tokens)]),
            "last_page_lengths": last_positions % self.page_size + 1,
        }
        for name in ("state_pages", "draft_starts", "table_rows", "last_keys"):
            del arrays[name]
        on_device, on_host = self._stager.stage(arrays)
        return StagedBatch(
            **on_device,
            table_rows=self._device.upload(batch.table_rows) if len(batch.table_rows) else None,
            last_keys=self._device.upload(batch.last_keys) if len(batch.last_keys) else None,
            host=on_host,
            decode_only=graph_size is not None,
            stage_links=None,
            states=self._stage_states(given, batch) if len(given.state_pages) else None,
        )

    def _stage_states(self, given: Batch, padded: Batch) -> StagedStates:
        def as_long_as(array: NDArray[np.int32], other: NDArray[np.int32]) -> NDArray[np.int32]:
            return np.append(array, array[-1:].repeat(len(other) - len(array)))

        arrays = {
            "row_slices": as_long_as(given.sequences, padded.sequences),
            "slice_starts": as_long_as(given.row_starts, padded.row_starts),
            "draft_starts": as_long_as(given.draft_starts, padded.row_starts[1:]),
            "pages": padded.state_pages,
        }
        on_device, _ = self._state_stager.stage(arrays)
        return StagedStates(**on_device)


def one_sequence_per_row(batch: Batch, page_size: int) -> Batch:
    """Make each row a sequence, so that the CUDA graphs for decode can also verify draft tokens.

    A row still sees the earlier rows of its real sequence, because every row's keys and values are
    stored before attention runs.
    """
    num_rows = len(batch.tokens)
    if num_rows == len(batch.row_starts) - 1:
        return batch
    row_starts = np.arange(num_rows + 1, dtype=np.int32)
    table_starts = batch.page_starts[batch.sequences]
    table_lengths = batch.positions // page_size + 1

    def for_each_row(pages: NDArray[np.int32]) -> NDArray[np.int32]:
        spans = zip(table_starts, table_lengths, strict=True)
        return np.concatenate([pages[start : start + length] for start, length in spans])

    return batch._replace(
        sequences=row_starts[:-1],
        row_starts=row_starts,
        page_starts=np.append(0, table_lengths.cumsum()).astype(np.int32),
        pages=for_each_row(batch.pages),
        state_pages=for_each_row(batch.state_pages),
    )


def one_token_batch() -> Batch:
    """Return the dummy batch of trials and captures: token 0 at the start of page 0, no adapter."""
    return Batch(
        tokens=np.array([0], np.int32),
        positions=np.array([0], np.int32),
        sequences=np.array([0], np.int32),
        row_starts=np.array([0, 1], np.int32),
        page_starts=np.array([0, 1], np.int32),
        pages=np.array([0], np.int32),
        output_rows=np.array([0], np.int32),
        carried_rows=np.array([], np.int32),
        carried_from=np.array([], np.int32),
        adapters=np.array([-1], np.int32),
        state_pages=np.array([NO_STATE_PAGE], np.int32),
        draft_starts=np.array([1], np.int32),
    )


def _pad(batch: Batch, num_rows: int) -> Batch:
    """Pad a batch to `num_rows` rows with dummy sequences of one token.

    They attend to page 0, whatever it holds, and their logits are dropped.
    """
    num_padding_rows = num_rows - len(batch.tokens)
    if not num_padding_rows:
        return batch
    zeros = np.zeros(num_padding_rows, np.int32)
    row_starts = np.arange(num_rows + 1, dtype=np.int32)
    padding_page_starts = batch.page_starts[-1] + row_starts[1 : num_padding_rows + 1]
    return batch._replace(
        tokens=np.concatenate((batch.tokens, zeros)),
        positions=np.concatenate((batch.positions, zeros)),
        rope_positions=np.concatenate((batch.rope_positions, zeros.repeat(NUM_ROPE_AXES))),
        sequences=row_starts[:-1],
        row_starts=row_starts,
        page_starts=np.concatenate((batch.page_starts, padding_page_starts)),
        pages=np.concatenate((batch.pages, zeros)),
        state_pages=np.concatenate((batch.state_pages, zeros + NO_STATE_PAGE)),
        output_rows=row_starts[:-1],
        adapters=np.concatenate((batch.adapters, zeros + NO_ADAPTER)),
    )
