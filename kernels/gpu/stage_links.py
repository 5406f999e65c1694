"""A pipeline stage's receives and sends, which run just before and after its CUDA graph.

torch cannot capture them. So the graph reads and writes buffers that never move, and the host
launches the receives and the sends on those buffers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.interface import Exchange


class _Link(NamedTuple):
    """One receive or send. A receive's `x` has no columns, and nor has a send's `out`."""

    function: Exchange
    x: Tensor
    out: Tensor


class StageLinks:
    """The point-to-point exchanges of one graph. The first forward pass defines them."""

    def __init__(self) -> None:
        self._links: list[_Link] = []
        self._num_calls = 0

    def begin_pass(self) -> None:
        """Prepare for a forward pass, which makes the same calls of `exchange` as any other."""
        self._num_calls = 0

    def exchange(self, function: Exchange, x: Tensor, width: int) -> Tensor:
        """Stand in for the pass's next exchange: keep what it sends, or return what it gets."""
        if self._num_calls == len(self._links):
            self._links.append(_Link(function, torch.zeros_like(x), x.new_zeros(len(x), width)))
        link = self._links[self._num_calls]
        self._num_calls += 1
        link.x.copy_(x)
        return link.out

    def receive(self) -> None:
        """Queue the receives, whose results the graph reads."""
        for link in self._links:
            if link.out.shape[1]:
                link.function(link.x, link.out)

    def send(self) -> None:
        """Queue the sends of what the graph has written."""
        for link in self._links:
            if not link.out.shape[1]:
                link.function(link.x, link.out)
