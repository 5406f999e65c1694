"""What every part of a forward pass is given, besides its rows."""

from dataclasses import dataclass, field

from splitserve.kernels.interface import Groups, Inputs, Kernels, Rows, Selection
from splitserve.kernels.operands import Norm
from splitserve.models.page_layout import PageLayout, Pools
from splitserve.models.shard import Collectives
from splitserve.models.vision.decoder_inputs import ImageInputs


@dataclass(frozen=True, kw_only=True)
class Step:
    """One forward pass, as the layers see it."""

    kernels: Kernels
    inputs: Inputs
    pools: Pools
    layout: PageLayout
    collectives: Collectives | None = None  # set under tensor parallelism
    adapters: Groups | None = None  # set if the worker serves LoRA adapters
    embeddings: Rows | None = None  # of the rows' tokens, if a layer reads them
    images: ImageInputs | None = None  # set if the model sees
    outputs_only: bool = False  # whether only the rows whose logits are wanted are left
    selections: list[Selection] = field(default_factory=list)  # The last indexer's choice is here.

    def all_reduce(self, x: Rows, width: int) -> Rows:
        """Add up the partial results of the tensor-parallel ranks."""
        if not self.collectives:
            return x
        return self.kernels.exchange(self.collectives.all_reduce, x, width, self.inputs)

    def norm(self, x: Rows, norm: Norm | None) -> Rows:
        """Apply an RMS norm, if there is one."""
        return self.kernels.add_rms_norm(x, None, norm)[0] if norm else x

    def scale(self, x: Rows, factor: float) -> Rows:
        """Multiply by a number, unless that is 1."""
        return x if factor == 1 else self.kernels.scale_add(x, factor)
