"""The running of a forward pass: eagerly for prefill, and from a CUDA graph for decode."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import torch

from splitserve.kernels.batch import Batch, Limits
from splitserve.kernels.gpu.device import Device
from splitserve.kernels.gpu.stage_links import StageLinks
from splitserve.kernels.gpu.staging import (
    BatchStager,
    StagedBatch,
    one_token_batch,
)
from splitserve.kernels.interface import Forward


def graph_sizes(max_size: int) -> list[int]:
    """Return the batch sizes, in rows, for which a CUDA graph is captured.

    A batch is padded up to the nearest of these sizes.
    """
    candidates = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, max_size, 32)]
    smaller_sizes = [size for size in candidates if size < max_size]
    return [*smaller_sizes, max_size]


class GpuProgram:
    """A forward pass on the GPU. Until `capture_graphs` is called, every batch runs eagerly.

    `plan_attention` prepares attention on the host before each pass, since a CUDA graph cannot
    replay work on the host.
    """

    def __init__(
        self,
        forward: Forward,
        limits: Limits,
        device: Device,
        stager: BatchStager,
        plan_attention: Callable[[StagedBatch], None],
    ) -> None:
        self._forward = forward
        self._limits = limits
        self._device = device
        self._stager = stager
        self._plan_attention = plan_attention
        self._graph_sizes: list[int] = []
        self._replay_by_size: dict[int, Callable[[], None]] = {}
        self._graph_logits: torch.Tensor  # Every graph writes its logits to the start of this.

    def __call__(self, batch: Batch, previous: torch.Tensor | None = None) -> torch.Tensor:
        """Queue the forward pass and return its logits.

        `previous` has the tokens that the step before sampled.
        """
        self._limits.check(batch)
        num_rows = len(batch.tokens)
        graph_size = self._choose_graph_size(batch)
        self._device.make_current()
        staged = self._stager.stage(batch, graph_size)
        if previous is not None and len(batch.carried_rows):
            # The host has not seen these tokens yet, so they are copied on the device.
            staged.tokens[staged.carried_rows] = previous[staged.carried_from].int()
        self._plan_attention(staged)
        if graph_size is None:
            logits: torch.Tensor = self._forward(staged)
            return logits
        self._replay_by_size[graph_size]()
        return self._graph_logits[:num_rows]

    def capture_graphs(self) -> None:
        """Capture a CUDA graph for each batch size. This writes to page 0 of the pool.

        The largest graph is captured first, so that the smaller ones can reuse its memory.
        """
        sizes = graph_sizes(self._limits.max_sequences)
        self._device.make_current()
        for size in reversed(sizes):
            self._replay_by_size[size] = self._capture(size)
            self._device.record_event().synchronize()
        self._graph_sizes = sizes

    def _choose_graph_size(self, batch: Batch) -> int | None:
        """Return the smallest graph size that holds the batch, or None if it must run eagerly."""
        num_rows = len(batch.tokens)
        if not self._graph_sizes or num_rows > self._graph_sizes[-1]:
            return None
        # A graph computes logits for every row, and takes no row from an image.
        if num_rows != len(batch.output_rows) or len(batch.table_rows):
            return None
        return self._graph_sizes[bisect_left(self._graph_sizes, num_rows)]

    def _capture(self, size: int) -> Callable[[], None]:
        """Capture the graph for `size` rows, and return the function that runs a step with it.

        The graph reads the stager's buffers, into which every later batch is copied.
        """
        links = StageLinks()
        staged = replace(self._stager.stage(one_token_batch(), size), stage_links=links)
        self._plan_attention(staged)
        logits = self._forward(staged)  # An eager run compiles the kernels.
        if size == self._limits.max_sequences:
            self._graph_logits = torch.empty_like(logits)

        def run_forward() -> None:
            links.begin_pass()
            self._graph_logits[:size] = self._forward(staged)

        replay = self._device.capture(run_forward)

        def run_step() -> None:
            links.receive()
            replay()
            links.send()

        return run_step
