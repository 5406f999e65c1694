"""A model's tensors, read one at a time from its files or drawn at random."""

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

EMBEDDING = "model.embed_tokens"
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Weights(Protocol):
    """A source of a model's tensors."""

    dtype: torch.dtype  # of the matrices that are not quantized

    def digest(self) -> str:
        """Return a string that identifies these weights, for the fingerprint."""

    def read(self, name: str, *shape: int) -> Tensor:
        """Return a whole tensor of floats, which must have this shape."""

    def matrix(self, projection: Projection) -> Tensor | Quantized:
        """Return this rank's rows and columns of a weight matrix.

        The result is quantized if the checkpoint stores the matrix quantized.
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

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self.dtype, device=self._device)
        if "norm" in name:
            return tensor.normal_(mean=1.0, std=0.1, generator=generator)
        # This spread keeps activations near 1 at any width.
        return tensor.normal_(mean=0.0, std=shape[-1] ** -0.5, generator=generator)

    def matrix(self, projection: Projection) -> Tensor:
        name = f"{projection.module}.weight"
        return self.read(name, projection.out_features, projection.in_features)[_slices(projection)]


class StoredWeights:
    """The tensors in a checkpoint's files."""

    def __init__(
        self,
        files: list[Path],
        dtype: torch.dtype | None = None,
        quant_config: QuantConfig | None = None,
    ) -> None:
        """List the tensors in the files.

        Matrices will be converted to `dtype`, which defaults to the type of the stored embedding.
        """
        self._files = files
        self._quant_config = quant_config
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for path in files:
            try:
                self._readers |= _tensor_readers(path)
            except (SafetensorError, OSError, RuntimeError, EOFError, pickle.PickleError) as error:
                raise StartupError(f"cannot read {path}: {first_line(error)}") from error
        self.unread = set(self._readers)  # the names of the tensors that nobody has asked for
        self.dtype = dtype or self._read_floats(f"{EMBEDDING}.weight").dtype

    @property
    def names(self) -> Collection[str]:
        """Return the names of all tensors in the files."""
        return self._readers.keys()

    def digest(self) -> str:
        return checkpoint.digest(self._files)

    def stored(self, name: str) -> Tensor | None:
        """Return a tensor just as it is stored, or None if the files have none of that name."""
        self.unread.discard(name)
        return self._readers[name]() if name in self._readers else None

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._read_floats(name)
        _check_shape(name, tensor.shape, shape)
        return tensor.to(self.dtype) if len(shape) == 2 else tensor

    def matrix(self, projection: Projection) -> Tensor | Quantized:
        """Return this rank's rows and columns of a weight matrix.

        If the matrix is not quantized, only that part is read from disk.
        """
        shape = (projection.out_features, projection.in_features)
        quantized = self._read_quantized(projection)
        if quantized:
            _check_shape(projection.module, quantized.shape, shape)
            return quantized_block(quantized, projection)
        name = f"{projection.module}.weight"
        floats = self._read_floats(name)
        _check_shape(name, floats.shape, shape)
        return floats[_slices(projection)].to(self.dtype)

    def _read_quantized(self, projection: Projection) -> Quantized | None:
        """Return a whole matrix if it is stored quantized, and otherwise None."""
        if not self._quant_config:
            return None
        module = projection.module
        try:
            return unpack(
                self._quant_config,
                read_tensor=lambda name: self.stored(f"{module}.{name}"),
                out_features=projection.out_features,
                in_features=projection.in_features,
            )
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise StartupError(f"cannot unpack {module}: {first_line(error)}") from error

    def _read_floats(self, name: str) -> Tensor:
        tensor = self.stored(name)
        if tensor is None:
            raise StartupError(f"the checkpoint has no tensor named {name}")
        if tensor.dtype not in _FLOAT_DTYPES:
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not implemented")
        return tensor


def quantized_block(matrix: Quantized, projection: Projection) -> Quantized:
    """Cut a rank's rows and columns out of a quantized matrix.

    Raise StartupError, with the reason, if the matrix cannot be cut there.
    """
    rows, columns = _slices(projection)
    try:
        return matrix.block(rows, columns)
    except ValueError as error:
        raise StartupError(f"--tp-size cannot split {projection.module}: {error}") from error


def _slices(projection: Projection) -> tuple[slice, slice]:
    rows = projection.rows
    columns = projection.columns
    return slice(rows.start, rows.stop), slice(columns.start, columns.stop)


def _tensor_readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Return, for the name of each tensor in a file, a function that reads it."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            names = file.keys()
        return {name: partial(_read_safetensor, path, name) for name in names}
    # Draft heads are published as pickles. With `weights_only`, no code in one is run.
    tensors = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise pickle.UnpicklingError("it does not hold tensors by name")
    return {name: tensor.detach for name, tensor in tensors.items()}


def _read_safetensor(path: Path, name: str) -> Tensor:
    # The file is mapped only while its tensor lives, so loading never holds the model twice.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _check_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        raise StartupError(f"{name} has shape {tuple(stored)}, but the config implies {implied}")
