"""What images change in the decoder: some rows' embeddings, their rope, and what they see."""

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.kernels.batch import NUM_ROPE_AXES
from splitserve.kernels.interface import Kernels
from splitserve.models.spec import AttentionSpec, ModelSpec
from splitserve.models.vision.spec import VisionSpec


class ImageInputs:
    """The table from which a step takes its images' rows, and the options for its layers."""

    def __init__(self, kernels: Kernels, model: ModelSpec, spec: VisionSpec, max_rows: int) -> None:
        """Allocate the table for a step of `max_rows`. Raise unless the tower fits the model."""
        if spec.output_width != model.hidden_size * (1 + len(spec.deepstack)):
            raise StartupError(
                "the vision tower's output is not as wide as the model's hidden_size"
            )
        self.spec = spec
        self.table = kernels.table(max_rows, spec.output_width)
        # The second list has what is added to the output of each of the first layers.
        self.embeddings, *self.deepstack = self.table.split(model.hidden_size, dim=1)
        self.rope_axes: Tensor | None = None
        rope = model.attentions[0].rope
        if spec.mrope_sections and rope:
            pairs = torch.arange(rope.num_pairs)
            axes = pairs % NUM_ROPE_AXES
            ends = NUM_ROPE_AXES * torch.tensor(spec.mrope_sections)
            self.rope_axes = kernels.indices(axes.where(pairs < ends[axes], 0))

    def is_two_way(self, attention: AttentionSpec) -> bool:
        """Return whether a tile's rows see all of the tile in a layer with this attention."""
        two_way = self.spec.two_way
        return two_way == "all" or (two_way == "windows" and bool(attention.window))
