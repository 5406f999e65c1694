"""A rank's LoRA adapters. All stay in host memory, and those in use are copied into slots."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.errors import StartupError
from splitserve.kernels.batch import NO_ADAPTER
from splitserve.kernels.blocks import Block
from splitserve.kernels.interface import Kernels
from splitserve.models.layers.linear import LowRank
from splitserve.models.loading import inventory
from splitserve.models.loading.names import is_for_images, is_of_another_modality, our_name
from splitserve.models.loading.projections import FusedProjections, Projection
from splitserve.models.lora.peft import Adapter, LoraWeights
from splitserve.models.spec import ModelSpec


class _SlotBlocks(NamedTuple):
    """What one adapter puts in the shrink (lora_A) and expand (lora_B) matrices of one layer."""

    shrink: list[Block]
    expand: list[Block]


class AdapterSlots:
    """A fixed number of places for adapters beside each linear layer, reused in LRU order."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels, dtype: torch.dtype, num_slots: int, max_rank: int
    ) -> None:
        self.num_slots = num_slots
        self.adapting_tower: set[str] = set()  # digests of adapters that are right only for text
        # This rank's blocks of every loaded adapter, by the adapter's digest and then by layer.
        self.loaded: dict[str, dict[FusedProjections, _SlotBlocks]] = {}
        self._kernels = kernels
        self._dtype = dtype
        self._max_rank = max_rank
        self._renames = spec.tensor_names.renames
        self._targets = {
            projection.module: projection for projection in adaptable_projections(spec)
        }
        self._stacks: dict[FusedProjections, LowRank] = {}
        self._slot_by_digest: OrderedDict[str, int] = OrderedDict()  # least recently used first

    def allocate(self, fused: FusedProjections) -> LowRank:
        """Make the empty slots for one linear layer of the model.

        Each of the fused projections has its own `max_rank` rows of `shrink` and columns of
        `expand`. Whatever an adapter does not fill is zero, which changes no bit of a sum.
        """
        num_channels = len(fused) * self._max_rank
        num_rows = sum(len(projection.rows) for projection in fused)
        shrink_shape = (num_channels, len(fused[0].columns))
        self._stacks[fused] = LowRank(
            shrink=self._kernels.slots(shrink_shape, self.num_slots, self._dtype),
            expand=self._kernels.slots((num_rows, num_channels), self.num_slots, self._dtype),
        )
        return self._stacks[fused]

    def load(self, adapter: Adapter) -> None:
        """Check that an adapter fits the model, and keep this rank's part of it in host memory.

        Any thread may call this. It leaves nothing but copying for the engine's thread to do.
        """
        modules = {
            our_name(module, self._renames): weights
            for module, weights in adapter.modules.items()
            if not is_of_another_modality(module)
        }
        for module, weights in modules.items():
            self._check(module, weights)
        if any(map(is_for_images, adapter.modules)):
            self.adapting_tower.add(adapter.digest)
        self.loaded[adapter.digest] = {
            fused: self._slot_blocks(fused, modules) for fused in self._stacks
        }

    def place(self, digests: Sequence[str]) -> NDArray[np.int32]:
        """Make sure that each of a step's adapters is in a slot, and return their slots.

        The result ends with an extra -1, so that indexing it with -1, for no adapter, gives -1.
        """
        for digest in self._slot_by_digest.keys() & digests:
            self._slot_by_digest.move_to_end(digest)
        for digest in digests:
            if digest not in self._slot_by_digest:
                self._copy_into_slot(digest)
        return np.array([*map(self._slot_by_digest.get, digests), NO_ADAPTER], np.int32)

    def _copy_into_slot(self, digest: str) -> None:
        """Put a loaded adapter into a free slot, or else into the least recently used one."""
        blocks = self.loaded[digest]
        if len(self._slot_by_digest) == self.num_slots:
            _, slot = self._slot_by_digest.popitem(last=False)
        else:
            slot = len(self._slot_by_digest)
        self._slot_by_digest[digest] = slot
        for fused, stacks in self._stacks.items():
            self._kernels.replace(stacks.shrink, slot, blocks[fused].shrink)
            self._kernels.replace(stacks.expand, slot, blocks[fused].expand)

    def _check(self, module: str, weights: LoraWeights) -> None:
        target = self._targets.get(module)
        if not target:
            raise StartupError(
                f"its target_modules have {module}: only the projections of this model's attention"
                " and dense MLPs can be adapted, and not kv_b_proj"
            )
        shape = (len(weights.lora_b), weights.lora_a.shape[1])
        model_shape = (target.out_features, target.in_features)
        if shape != model_shape:
            raise StartupError(f"its {module} is {shape}, and the model's {model_shape}")
        lora_rank = len(weights.lora_a)
        if lora_rank > self._max_rank:
            raise StartupError(f"its rank is {lora_rank}, and --max-lora-rank is {self._max_rank}")

    def _slot_blocks(self, fused: FusedProjections, modules: dict[str, LoraWeights]) -> _SlotBlocks:
        """Cut an adapter's matrices for one linear layer down to this rank's rows and columns."""
        blocks = _SlotBlocks(shrink=[], expand=[])
        first_row = 0
        for index, projection in enumerate(fused):
            if weights := modules.get(projection.module):
                first_channel = index * self._max_rank
                lora_a = weights.lora_a[:, projection.columns].to(self._dtype)
                lora_b = (weights.lora_b[projection.rows, :].float() * weights.scale).to(
                    self._dtype
                )
                blocks.shrink.append(Block(first_channel, 0, self._kernels.pin(lora_a)))
                blocks.expand.append(Block(first_row, first_channel, self._kernels.pin(lora_b)))
            first_row += len(projection.rows)
        return blocks


def adaptable_projections(spec: ModelSpec) -> list[Projection]:
    """List the whole model's projections that an adapter may change."""
    return [matrices.projection for matrices in inventory.of_model(spec) if matrices.adaptable]
