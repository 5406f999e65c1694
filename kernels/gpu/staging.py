"""Gets a step's arrays to the device in one copy, at addresses that never change."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.kernels.gpu.device import Device
from splitserve.kernels.interface import MAX_STEPS_IN_FLIGHT, Batch, Limits

_ALIGNMENT = 16


class Stager:
    """Named arrays side by side in one buffer. Only the used part of the last is copied."""

    def __init__(self, device: Device, **arrays: tuple[int, torch.dtype]) -> None:
        self._spans, size = {}, 0
        for name, (capacity, dtype) in arrays.items():
            self._spans[name] = size, capacity * dtype.itemsize, dtype
            size += -(-capacity * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device.torch)
        self._on_device = self._views(self._buffer)
        # A copy is only queued, so its source must stay as it is until its step has ended.
        hosts = [device.pinned(size, torch.uint8) for _ in range(MAX_STEPS_IN_FLIGHT)]
        self._hosts = itertools.cycle([(host, self._views(host)) for host in hosts])

    def stage(self, arrays: Mapping[str, NDArray[Any]]) -> tuple[Any, Any]:
        """The arrays on the device, and their pinned copies, by name."""
        (host, views), end = next(self._hosts), 0
        for name, array in arrays.items():
            views[name].numpy()[: len(array)] = array
            end = max(end, self._spans[name][0] + len(array) * views[name].itemsize)
        self._buffer[:end].copy_(host[:end], non_blocking=True)
        on_device = {name: self._on_device[name][: len(array)] for name, array in arrays.items()}
        return on_device, {name: views[name][: len(array)] for name, array in arrays.items()}

    def _views(self, buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        spans = self._spans.items()
        return {
            name: buffer[start : start + size].view(kind) for name, (start, size, kind) in spans
        }


@dataclass(frozen=True)
class Staged:
    """A `Batch` on the device."""

    tokens: torch.Tensor
    positions: torch.Tensor
    sequences: torch.Tensor
    row_starts: torch.Tensor
    page_starts: torch.Tensor
    output_rows: torch.Tensor
    carried_rows: torch.Tensor
    carried_from: torch.Tensor
    adapters: torch.Tensor
    live_rows: torch.Tensor  # one number: the rows after these are padding, and store nothing
    last_page_lengths: torch.Tensor
    pages: torch.Tensor
    host: Mapping[str, torch.Tensor]
    decode_only: bool  # one row for each sequence, padded to a graph's size


class BatchStager:
    def __init__(self, device: Device, limits: Limits, page_size: int) -> None:
        self.page_size = page_size
        self.max_pages = limits.sequences * -(-limits.context // page_size)
        by_row = max(limits.rows, limits.sequences), torch.int32
        by_sequence = limits.sequences + 1, torch.int32
        self._stager = Stager(
            device,
            **dict.fromkeys(
                ("tokens", "positions", "sequences", "output_rows", "adapters"), by_row
            ),
            **dict.fromkeys(("row_starts", "page_starts", "last_page_lengths"), by_sequence),
            **dict.fromkeys(("carried_rows", "carried_from", "live_rows"), by_sequence),
            pages=(self.max_pages, torch.int32),
        )

    def stage(self, batch: Batch, graph_rows: int | None = None) -> Staged:
        live_rows = np.array([len(batch.tokens)])
        if graph_rows:
            batch = _padded(batch, graph_rows)
        lengths = batch.positions[batch.row_starts[1:] - 1] % self.page_size + 1
        arrays = {**batch._asdict(), "live_rows": live_rows, "last_page_lengths": lengths}
        on_device, host = self._stager.stage(arrays)
        return Staged(**on_device, host=host, decode_only=graph_rows is not None)


def row_by_row(batch: Batch, page_size: int) -> Batch:
    """Make each row a sequence, so that drafts are checked by the graphs of plain decoding.

    A row still sees the rows before it: all are stored before any attends.
    """
    if len(batch.tokens) == len(batch.row_starts) - 1:
        return batch
    every = np.arange(len(batch.tokens) + 1, dtype=np.int32)
    starts, counts = batch.page_starts[batch.sequences], batch.positions // page_size + 1
    tables = [batch.pages[start : start + n] for start, n in zip(starts, counts, strict=True)]
    return batch._replace(
        sequences=every[:-1],
        row_starts=every,
        page_starts=np.append(0, counts.cumsum()).astype(np.int32),
        pages=np.concatenate(tables),
    )


def _padded(batch: Batch, rows: int) -> Batch:
    """Add sequences of one token that read page 0, whatever it holds. Their logits are dropped."""
    zeros, every = np.zeros(rows - len(batch.tokens), np.int32), np.arange(rows + 1, dtype=np.int32)
    more_starts = batch.page_starts[-1] + every[1 : len(zeros) + 1]
    return batch._replace(
        tokens=np.concatenate((batch.tokens, zeros)),
        positions=np.concatenate((batch.positions, zeros)),
        sequences=every[:-1],
        row_starts=every,
        page_starts=np.concatenate((batch.page_starts, more_starts)),
        pages=np.concatenate((batch.pages, zeros)),
        output_rows=every[:-1],
        adapters=np.concatenate((batch.adapters, zeros - 1)),
    )
