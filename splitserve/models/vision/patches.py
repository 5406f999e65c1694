"""Cuts a tile into patches, and gives each its pixels, its position embedding and its rope.

Patches are numbered token by token, so that those of one token are consecutive rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.models.vision.modules import Modules
from splitserve.models.vision.spec import VisionSpec
from splitserve.request import ImageSpan, Tile

_NUM_CHANNELS = 3


class PatchInputs(NamedTuple):
    """What some patches bring to the tower. Each is float32, with a row for each patch."""

    pixels: Tensor
    position_embeddings: Tensor
    rope: Tensor  # the cosines, and then the sines


class Patcher:
    """A tower's weights for patches. It works on the host, so every device gets the same inputs."""

    def __init__(self, modules: Modules, spec: VisionSpec) -> None:
        patches = spec.patches
        read = modules.weights.read
        self._spec = spec
        self._num_frames = patches.num_frames or 1
        self.num_inputs = self._num_frames * patches.size**2 * _NUM_CHANNELS
        name = f"{patches.module}.weight"
        bias = None
        if patches.is_convolution:
            frames = [patches.num_frames] if patches.num_frames else []
            weight = read(name, spec.hidden_size, _NUM_CHANNELS, *frames, *[patches.size] * 2)
            weight = weight.movedim(1, -1).flatten(1)
            bias = read(f"{patches.module}.bias", spec.hidden_size)
        else:
            weight = read(name, spec.hidden_size, self.num_inputs)
        self.project = modules.product(name, weight, bias)

        side = patches.num_positions
        shape = (2, side) if patches.positions == "by_axis" else (side * side,)
        table = read(patches.position_tensor, *shape, spec.hidden_size)
        self._positions = table.to("cpu", copy=True).view(-1, side, spec.hidden_size)
        self._frequencies = torch.empty(0)
        if theta := spec.layer.rope_theta:
            axis_dim = spec.layer.head_dim // 2
            self._frequencies = 1 / theta ** (torch.arange(0, axis_dim, 2) / axis_dim)
        self.rope_width = 4 * len(self._frequencies)

    def takes(self, span: ImageSpan) -> bool:
        """Return whether there are position embeddings for a tile of this shape."""
        patches = self._spec.patches
        sides = {span.height * self._spec.merge_size, span.width * self._spec.merge_size}
        if patches.positions == "square":
            return sides == {patches.num_positions}
        return patches.positions == "bilinear" or max(sides) <= patches.num_positions

    def inputs(self, span: ImageSpan, tile: Tile, rows: range) -> PatchInputs:
        """Return the inputs of some of a tile's patches."""
        merge_size = self._spec.merge_size
        size = self._spec.patches.size
        numbers = torch.arange(rows.start, rows.stop)
        tokens = numbers // merge_size**2
        y = tokens // span.width * merge_size + numbers // merge_size % merge_size
        x = tokens % span.width * merge_size + numbers % merge_size
        height = span.height * merge_size
        width = span.width * merge_size

        pixels = torch.frombuffer(tile.data, dtype=torch.uint8)
        pixels = pixels.view(height, size, width, size * _NUM_CHANNELS)[y, :, x].flatten(1)
        scales, offsets = torch.tensor([tile.scales, tile.offsets]).repeat(1, size * size)
        axes = (x, y) if self._spec.layer.rope_by_halves else (y, x)
        angles = torch.cat([torch.outer(axis, self._frequencies) for axis in axes], dim=1).double()
        return PatchInputs(
            pixels=(pixels * scales + offsets).repeat(1, self._num_frames),
            position_embeddings=self._embed_positions(y, x, height, width),
            rope=torch.cat((angles.cos(), angles.sin()), dim=1).float(),
        )

    def _embed_positions(self, y: Tensor, x: Tensor, height: int, width: int) -> Tensor:
        table = self._positions
        match self._spec.patches.positions:
            case "square":
                return table[y, x].float()
            case "by_axis":
                return table[0, x].float() + table[1, y]
            case "bilinear":
                total = torch.zeros(len(y), table.shape[-1])
                for rows, row_weights in self._neighbours(y, height):
                    for columns, column_weights in self._neighbours(x, width):
                        total += table[rows, columns] * (row_weights * column_weights)[:, None]
                return total

    def _neighbours(self, places: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        """Return the table's two indices round each place on a stretched axis, with weights."""
        last = self._spec.patches.num_positions - 1
        exact = places * last / max(1, length - 1)
        below = exact.long()
        return [(below, 1 - (exact - below)), ((below + 1).clamp(max=last), exact - below)]
