"""A model's tensors, one at a time: from safetensors shards, or random."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from splitserve import checkpoint
from splitserve.errors import StartupError, first_line

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
EMBEDDING = "model.embed_tokens.weight"


class Weights(Protocol):
    dtype: torch.dtype  # of the matrices

    def digest(self) -> str: ...

    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class RandomWeights:
    """Any shape, with no download. A tensor depends only on its name and the kind of device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device

    def digest(self) -> str:
        return f"random on {self._device.type}"

    def read(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        # This spread keeps activations near 1 at any width.
        mean, spread = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        tensor = torch.empty(shape, dtype=self.dtype, device=self._device)
        return tensor.normal_(mean, spread, generator=generator)


class StoredWeights:
    def __init__(self, files: list[Path], dtype: torch.dtype | None = None) -> None:
        """Matrices are converted to `dtype`, which defaults to the embedding's stored type."""
        self._files = files
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                        part = shard.get_slice(name)
                        self._tensors[name] = path, tuple(part.get_shape()), part.get_dtype()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {first_line(error)}") from error
        self.dtype = dtype or _STORED_TYPES[self._find(EMBEDDING)[2]]

    def digest(self) -> str:
        return checkpoint.digest(self._files)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        path, stored_shape, _ = self._find(name)
        if stored_shape != shape:
            raise StartupError(f"{name} has shape {stored_shape}, but the config implies {shape}")
        # The file is mapped only while its tensor lives, so loading never holds the model twice.
        with safe_open(path, "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor.to(self.dtype) if len(shape) == 2 else tensor

    def _find(self, name: str) -> tuple[Path, tuple[int, ...], str]:
        if name not in self._tensors:
            raise StartupError(f"the checkpoint has no tensor named {name}")
        if (stored := self._tensors[name][2]) not in _STORED_TYPES:
            raise StartupError(f"{name} is stored as {stored}, which is not implemented")
        return self._tensors[name]
