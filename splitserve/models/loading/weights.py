"""A model's tensors, one at a time: from its files, or random."""

import pickle
import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitserve.errors import StartupError, first_line
from splitserve.kernels.quantized import Quantized
from splitserve.models.loading.projections import Projection
from splitserve.models.quantization.config import QuantConfig
from splitserve.models.quantization.unpack import unpack
from splitserve.pretrained import checkpoint

_STORED_TYPES = torch.bfloat16, torch.float16, torch.float32
EMBEDDING = "model.embed_tokens"


class Weights(Protocol):
    dtype: torch.dtype  # of the matrices that are not quantized

    def digest(self) -> str: ...

    def read(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, part: Projection) -> Tensor | Quantized: ...


class RandomWeights:
    """Any shape, with no download. A tensor depends only on its name and the kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device

    def digest(self) -> str:
        return f"random on {self._device.type}"

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        # This spread keeps activations near 1 at any width.
        mean, spread = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        tensor = torch.empty(shape, dtype=self.dtype, device=self._device)
        return tensor.normal_(mean, spread, generator=generator)

    def matrix(self, part: Projection) -> Tensor:
        return self.read(f"{part.module}.weight", part.width, part.depth)[_block(part)]


class StoredWeights:
    def __init__(
        self,
        files: list[Path],
        dtype: torch.dtype | None = None,
        packing: QuantConfig | None = None,
    ) -> None:
        """Matrices are converted to `dtype`, which defaults to the embedding's stored type."""
        self._files, self._packing = files, packing
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for path in files:
            try:
                self._readers |= _readers(path)
            except (SafetensorError, OSError, RuntimeError, EOFError, pickle.PickleError) as error:
                raise StartupError(f"cannot read {path}: {first_line(error)}") from error
        self.unread = set(self._readers)
        self.dtype = dtype or self._floats(f"{EMBEDDING}.weight").dtype

    @property
    def names(self) -> Collection[str]:
        return self._readers.keys()

    def digest(self) -> str:
        return checkpoint.digest(self._files)

    def stored(self, name: str) -> Tensor | None:
        self.unread.discard(name)
        return self._readers[name]() if name in self._readers else None

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._floats(name)
        _check_shape(name, tensor.shape, shape)
        return tensor.to(self.dtype) if len(shape) == 2 else tensor

    def matrix(self, part: Projection) -> Tensor | Quantized:
        """Of a matrix of floats, only the block is read from its file."""
        module, width, depth, _, _ = part
        try:
            matrix = self._packing and unpack(
                self._packing, lambda name: self.stored(f"{module}.{name}"), width, depth
            )
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise StartupError(f"cannot unpack {module}: {first_line(error)}") from error
        if not matrix:
            floats = self._floats(f"{module}.weight")
            _check_shape(f"{module}.weight", floats.shape, (width, depth))
            return floats[_block(part)].to(self.dtype)
        _check_shape(module, matrix.shape, (width, depth))
        return cut(matrix, part)

    def _floats(self, name: str) -> Tensor:
        if (tensor := self.stored(name)) is None:
            raise StartupError(f"the checkpoint has no tensor named {name}")
        if tensor.dtype not in _STORED_TYPES:
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not implemented")
        return tensor


def cut(matrix: Quantized, part: Projection) -> Quantized:
    try:
        return matrix.block(*_block(part))
    except ValueError as error:
        raise StartupError(f"--tp-size cannot split {part.module}: {error}") from error


def _block(part: Projection) -> tuple[slice, slice]:
    return slice(part.rows.start, part.rows.stop), slice(part.columns.start, part.columns.stop)


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix != ".safetensors":  # Drafters are published as pickles. No code in one is run.
        tensors = torch.load(path, "cpu", weights_only=True)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise pickle.UnpicklingError("it does not hold tensors by name")
        return {name: tensor.detach for name, tensor in tensors.items()}
    with safe_open(path, "pt") as shard:
        names = shard.keys()
    return {name: partial(_read, path, name) for name in names}


def _read(path: Path, name: str) -> Tensor:
    # The file is mapped only while its tensor lives, so loading never holds the model twice.
    with safe_open(path, "pt") as shard:
        tensor: Tensor = shard.get_tensor(name)
    return tensor


def _check_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        raise StartupError(f"{name} has shape {tuple(stored)}, but the config implies {implied}")
