"""A source of a model's tensors, and one that draws them at random."""

import zlib
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from splitserve.kernels.quantized import Quantized
from splitserve.models.loading.projections import Projection


class Weights(Protocol):
    """A source of a model's tensors, under the names that `names.py` gives them."""

    dtype: torch.dtype  # of the matrices that are not quantized

    def digest(self) -> str:
        """Return a string that identifies these weights, for the fingerprint."""

    def has_module(self, module: str) -> bool:
        """Return whether the checkpoint has a matrix for a module."""

    def has_lm_head(self) -> bool:
        """Return whether the checkpoint has an LM head that is no copy of its embedding."""

    def is_bare(self) -> bool:
        """Return whether the checkpoint was saved from the model alone, with no head around it."""

    def read(self, name: str, *shape: int) -> Tensor:
        """Return a whole tensor of floats, which must have this shape."""

    def matrix(
        self, projection: Projection, dtype: torch.dtype | None = None
    ) -> Tensor | Quantized:
        """Return this rank's rows and columns of a weight matrix.

        It is quantized if the checkpoint stores it so, and otherwise has `dtype` or `self.dtype`.
        """

    def bias(self, projection: Projection) -> Tensor:
        """Return the bias for this rank's rows of a weight matrix."""

    def kv_scales(self, attention: str) -> tuple[float, float]:
        """Return what an 8-bit cache divides an attention module's keys and values by."""

    def leave(self, modules: Iterable[str]) -> None:
        """Note that other ranks read, and check, the tensors within these modules."""

    def has_tower(self) -> bool:
        """Return whether the checkpoint has the tensors of a vision tower."""

    def check_all_read(self, unused: Iterable[str] = (), *, of_tower: bool = False) -> None:
        """Raise StartupError if a tensor of the decoder, or the tower, is unread and matters.

        `unused` has regular expressions for the starts of more names that may be unread.
        """


class RandomWeights:
    """Random tensors of any shape, for `--load-format dummy`.

    A tensor's values depend only on its name and the kind of device, so all workers agree.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._device = device

    def digest(self) -> str:
        return f"random on {self._device.type}"

    def has_module(self, module: str) -> bool:
        return False

    def has_lm_head(self) -> bool:
        return False

    def is_bare(self) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self.dtype, device=self._device)
        if "norm" in name or "scal" in name:
            return tensor.normal_(mean=1.0, std=0.1, generator=generator)
        # This spread keeps activations near 1 at any width.
        return tensor.normal_(mean=0.0, std=shape[-1] ** -0.5, generator=generator)

    def matrix(self, projection: Projection, dtype: torch.dtype | None = None) -> Tensor:
        name = f"{projection.module}.weight"
        whole = self.read(name, projection.out_features, projection.in_features)
        return whole[projection.slices].to(dtype or self.dtype)

    def bias(self, projection: Projection) -> Tensor:
        rows, _ = projection.slices
        return self.read(f"{projection.module}.bias", projection.out_features)[rows]

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def leave(self, modules: Iterable[str]) -> None:
        pass

    def has_tower(self) -> bool:
        return True

    def check_all_read(self, unused: Iterable[str] = (), *, of_tower: bool = False) -> None:
        pass
