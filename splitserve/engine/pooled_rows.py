"""Copies to the host the parts of a step's output that embedding requests pool."""

from collections.abc import Collection

import torch

from splitserve.engine.pooler import OutputRow
from splitserve.engine.scheduling.slice import Slice


class PooledRows:
    """The rows of one step that go to a `Pooler`."""

    def __init__(self, slices: Collection[Slice], logits: torch.Tensor, extra: torch.Tensor):
        """Start the copy. `extra` has the columns of the step's output that are not logits."""
        blocks: dict[int, torch.Tensor] = {}  # by the index of the first row
        end = 0
        for slice_ in slices:
            end += slice_.num_outputs
            if not slice_.pooled_positions:
                continue
            start = end - slice_.num_outputs
            labels = [logits[start:end, token] for token in slice_.label_tokens]
            blocks[start] = torch.stack(labels, dim=1) if labels else extra[start:end]
        self._shapes = {start: block.shape for start, block in blocks.items()}
        # One copy for the whole step, which a GPU makes without holding up the host.
        values = torch.cat([block.flatten() for block in blocks.values()])
        self._values = values.float().to("cpu", non_blocking=True)

    def by_output(self) -> dict[int, OutputRow]:
        """Return the rows by their index among the step's outputs. The step must have ended."""
        rows: dict[int, OutputRow] = {}
        blocks = self._values.split([shape.numel() for shape in self._shapes.values()])
        for (start, shape), block in zip(self._shapes.items(), blocks, strict=True):
            rows.update(enumerate(block.view(shape).numpy(), start))
        return rows
