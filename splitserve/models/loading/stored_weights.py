"""A model's tensors, read one at a time from its files. It notes those that nobody read."""

import math
import pickle
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitserve.errors import StartupError, first_line
from splitserve.kernels.quantized import Quantized
from splitserve.models.loading.names import EMBEDDING, LM_HEAD, is_for_images, is_unused, our_name
from splitserve.models.loading.projections import Projection
from splitserve.models.quantization.config import QuantConfig
from splitserve.models.quantization.unpack import MATRIX_TENSORS, unpack
from splitserve.models.vision.spec import TOWER
from splitserve.pretrained import checkpoint

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Quantizers write these even where a model has no use for them. They are harmless if all zeros.
_NEUTRAL_IF_ZERO = (".bias", ".weight_zero_point")
# Where compressed-tensors, ModelOpt and vLLM's first format keep the scale of the keys or values.
_KV_SCALE_NAMES = ("{side}_scale", "{side}_proj.{side}_scale", "kv_scale")


class _Entry(NamedTuple):
    """A tensor in a file."""

    stored_name: str
    read: Callable[[], Tensor]


class StoredWeights:
    """The tensors in a checkpoint's files. `Weights` says what each method does."""

    def __init__(
        self,
        files: list[Path],
        dtype: torch.dtype | None = None,
        quant_config: QuantConfig | None = None,
        renames: tuple[tuple[str, str], ...] = (),
    ) -> None:
        """List the tensors in the files.

        Matrices will be converted to `dtype`, which defaults to the type of the stored embedding.
        """
        self._files = files
        self._digest = ""
        self._quant_config = quant_config
        self._entries: dict[str, _Entry] = {}
        for path in files:
            for entry in _list_tensors(path):
                name = our_name(entry.stored_name, renames)
                other_name = self._entries.get(name, entry).stored_name
                if other_name != entry.stored_name:
                    raise StartupError(
                        f"the checkpoint has both {other_name} and {entry.stored_name}"
                    )
                self._entries[name] = entry
        self._unread = set(self._entries)
        self._modules_of_other_ranks: set[str] = set()
        self.dtype = (
            dtype or _floats(f"{EMBEDDING}.weight", self.stored(f"{EMBEDDING}.weight")).dtype
        )

    @property
    def names(self) -> Collection[str]:
        """Return the names of all tensors in the files."""
        return self._entries.keys()

    def digest(self) -> str:
        self._digest = self._digest or checkpoint.digest(self._files)
        return self._digest

    def stored(self, name: str) -> Tensor | None:
        """Return a tensor just as it is stored, or None if the files have none of that name."""
        self._unread.discard(name)
        return self._entries[name].read() if name in self._entries else None

    def has_module(self, module: str) -> bool:
        return any(f"{module}.{kind}" in self._entries for kind in MATRIX_TENSORS)

    def has_lm_head(self) -> bool:
        lm_head = self.stored(f"{LM_HEAD}.weight")
        embedding = self.stored(f"{EMBEDDING}.weight")
        if lm_head is None or embedding is None or lm_head.dtype != embedding.dtype:
            return self.has_module(LM_HEAD)
        return not torch.equal(lm_head, embedding)

    def is_bare(self) -> bool:
        return any(entry.stored_name.startswith("layers.") for entry in self._entries.values())

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = _floats(name, self.stored(name))
        _check_shape(name, tensor.shape, shape)
        return tensor

    def matrix(
        self, projection: Projection, dtype: torch.dtype | None = None
    ) -> Tensor | Quantized:
        """Return this rank's rows and columns of a weight matrix.

        If the matrix is not quantized, only that part is read from disk.
        """
        shape = (projection.out_features, projection.in_features)
        read_tensor = partial(self._tensor_of, projection, self._is_transposed(projection))
        if self._quant_config:
            try:
                quantized = unpack(self._quant_config, read_tensor, *shape)
            except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
                raise StartupError(
                    f"cannot unpack {projection.module}: {first_line(error)}"
                ) from error
            if quantized:
                _check_shape(projection.module, quantized.shape, shape)
                return quantized_block(quantized, projection)
        name = f"{projection.module}.weight"
        floats = _floats(name, read_tensor("weight"))
        _check_shape(name, floats.shape, shape)
        return floats[projection.slices].to(dtype or self.dtype)

    def bias(self, projection: Projection) -> Tensor:
        name = f"{projection.module}.bias"
        bias = _floats(name, self._tensor_of(projection, False, "bias"))
        _check_shape(name, bias.shape, (projection.out_features,))
        rows, _ = projection.slices
        return bias[rows]

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self._kv_scale(attention, "k"), self._kv_scale(attention, "v")

    def leave(self, modules: Iterable[str]) -> None:
        self._modules_of_other_ranks.update(modules)

    def has_tower(self) -> bool:
        return any(map(is_for_images, self._entries))

    def check_all_read(self, unused: Iterable[str] = (), *, of_tower: bool = False) -> None:
        patterns = [re.compile(pattern) for pattern in unused]
        names = [
            name
            for name in sorted(self._unread)
            if is_for_images(name) == of_tower
            and not self._is_of_another_rank(name)
            and not any(pattern.match(name) for pattern in patterns)
            and not self._is_harmless(name)
        ]
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise StartupError(
                f"the checkpoint has a tensor named {self._entries[names[0]].stored_name}{others},"
                " for which the model in its config has no place"
            )

    def _tensor_of(self, projection: Projection, is_transposed: bool, kind: str) -> Tensor | None:
        """Return one of the tensors of a projection's module, such as its `weight`."""
        tensor = self.stored(f"{projection.module}.{kind}")
        if tensor is None or projection.expert is None:
            return tensor
        if tensor.ndim and len(tensor) > projection.expert:  # Experts may also share one scale.
            tensor = tensor[projection.expert]
        return tensor.T if is_transposed and tensor.ndim == 2 else tensor

    def _is_transposed(self, projection: Projection) -> bool:
        """Return whether a tensor of fused experts is stored as [expert, in, out]."""
        weight = None if projection.expert is None else self.stored(f"{projection.module}.weight")
        if weight is None:
            return False
        shape = (projection.out_features, projection.in_features)
        fits = weight.shape[1:] == shape
        fits_transposed = weight.shape[1:] == shape[::-1]
        return projection.transposed if fits == fits_transposed else fits_transposed

    def _kv_scale(self, attention: str, side: str) -> float:
        for pattern in _KV_SCALE_NAMES:
            name = f"{attention}.{pattern.format(side=side)}"
            scale = self.stored(name)
            if scale is None:
                continue
            if scale.numel() != 1 or not 0 < scale.item() < math.inf:
                raise StartupError(f"{name} is not one positive number, which an 8-bit cache needs")
            return float(scale.item())
        return 1.0

    def _is_of_another_rank(self, name: str) -> bool:
        modules = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return not self._modules_of_other_ranks.isdisjoint(modules)

    def _is_harmless(self, name: str) -> bool:
        if is_unused(name.removeprefix(f"{TOWER}.")):
            return True
        return name.endswith(_NEUTRAL_IF_ZERO) and not self._entries[name].read().float().any()


def quantized_block(matrix: Quantized, projection: Projection) -> Quantized:
    """Cut a rank's rows and columns out of a quantized matrix.

    Raise StartupError, with the reason, if the matrix cannot be cut there.
    """
    try:
        return matrix.block(*projection.slices)
    except ValueError as error:
        raise StartupError(f"--tp-size cannot split {projection.module}: {error}") from error


def _list_tensors(path: Path) -> list[_Entry]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
            return [_Entry(name, partial(_read_safetensor, path, name)) for name in names]
        # Draft heads are published as pickles. With `weights_only`, no code in one is run.
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise StartupError(f"cannot read {path}: it does not hold tensors by name")
    return [_Entry(str(name), tensor.detach) for name, tensor in tensors.items()]


def _read_safetensor(path: Path, name: str) -> Tensor:
    # The file is mapped only while its tensor lives, so loading never holds the model twice.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _floats(name: str, tensor: Tensor | None) -> Tensor:
    """Return a tensor that was looked up, after checking that it exists and holds floats."""
    if tensor is None:
        raise StartupError(f"the checkpoint has no tensor named {name}")
    if tensor.dtype not in _FLOAT_DTYPES:
        raise StartupError(f"{name} is stored as {tensor.dtype}, which is not implemented")
    return tensor


def _check_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        raise StartupError(f"{name} has shape {tuple(stored)}, but the config implies {implied}")
