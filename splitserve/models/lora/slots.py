"""A rank's adapters. All are kept in host memory, and those in use in slots beside the weights."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.kernels.interface import Kernels
from splitserve.models.layers import LowRank
from splitserve.models.loading import projections
from splitserve.models.loading.projections import Joined, Projection
from splitserve.models.lora.peft import Adapter, LoraWeights
from splitserve.models.shard import Shard
from splitserve.models.spec import ModelSpec


class AdapterSlots:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, dtype: torch.dtype, count: int, rank: int
    ) -> None:
        self._kernels, self._dtype, self.count, self._rank = kernels, dtype, count, rank
        self._targets = {each.module: each for each in adaptable(spec)}
        self._stacks: dict[Joined, LowRank] = {}
        self.loaded: dict[str, dict[str, LoraWeights]] = {}  # by digest: our block of each change
        self._placed: OrderedDict[str, int] = OrderedDict()  # least recently used first

    def add(self, joined: Joined) -> LowRank:
        """Make the slots for a matrix of the model."""
        blanks = self._matrices(joined, {})
        stacks = (self._kernels.stack([each] * self.count, self.count) for each in blanks)
        self._stacks[joined] = LowRank(*stacks)
        return self._stacks[joined]

    def load(self, adapter: Adapter) -> None:
        """Any thread may call this."""
        for module, change in adapter.changes.items():
            self._check(module, change)
        own = (part for joined in self._stacks for part in joined if part.module in adapter.changes)
        self.loaded[adapter.digest] = {p.module: _cut(adapter.changes[p.module], p) for p in own}

    def place(self, digests: Sequence[str]) -> NDArray[np.int32]:
        """A step's adapters' slots, and then -1, so that the index -1 gives itself."""
        for digest in self._placed.keys() & digests:
            self._placed.move_to_end(digest)
        for digest in (each for each in digests if each not in self._placed):
            changes, full = self.loaded[digest], len(self._placed) == self.count
            slot = self._placed.popitem(last=False)[1] if full else len(self._placed)
            self._placed[digest] = slot
            for joined, stacks in self._stacks.items():
                for stack, matrix in zip(stacks, self._matrices(joined, changes), strict=True):
                    self._kernels.replace(stack, slot, matrix)
        return np.array([*map(self._placed.get, digests), -1], np.int32)

    def _check(self, module: str, change: LoraWeights) -> None:
        if not (target := self._targets.get(module)):
            raise StartupError(
                f"its target_modules have {module}: only the projections of this model's attention"
                " and dense MLPs can be adapted"
            )
        if (shape := (len(change.expand), change.shrink.shape[1])) != target[1:3]:
            raise StartupError(f"its {module} is {shape}, and the model's {target[1:3]}")
        if (rank := len(change.shrink)) > self._rank:
            raise StartupError(f"its rank is {rank}, and --max-lora-rank is {self._rank}")

    def _matrices(self, joined: Joined, changes: dict[str, LoraWeights]) -> tuple[Tensor, Tensor]:
        """Each projection has its own columns between the two. Zeros change no bit of a sum."""
        between, ends = len(joined) * self._rank, list(accumulate(len(p.rows) for p in joined))
        shrink = torch.zeros(between, len(joined[0].columns), dtype=self._dtype)
        expand = torch.zeros(ends[-1], between, dtype=self._dtype)
        for index, (part, end) in enumerate(zip(joined, ends, strict=True)):
            if change := changes.get(part.module):
                own = slice(index * self._rank, index * self._rank + len(change.shrink))
                shrink[own] = change.shrink
                expand[end - len(part.rows) : end, own] = change.expand.float() * change.scale
        return shrink, expand


def adaptable(spec: ModelSpec) -> list[Projection]:
    whole: list[Joined] = []
    for index in range(spec.layers):
        name, inner = f"model.layers.{index}", spec.intermediate
        whole += projections.of_attention(f"{name}.self_attn", spec, Shard())
        if not spec.is_sparse(index):
            whole += projections.of_mlp(f"{name}.mlp", spec.hidden, inner, range(inner))
    return [part for joined in whole for part in joined]


def _cut(change: LoraWeights, block: Projection) -> LoraWeights:
    return LoraWeights(change.shrink[:, block.columns], change.expand[block.rows, :], change.scale)
