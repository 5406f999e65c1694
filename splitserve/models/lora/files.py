"""Reads an adapter's two files, which may be of any size or kind, without holding the GIL long."""

import hashlib
import stat
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from splitserve.errors import StartupError, first_line
from splitserve.pretrained import checkpoint
from splitserve.system.host import memory_bytes, open_memory_file

_MAX_JSON_BYTES = 4 << 20  # for the config, and for the header of the tensors
_HEADER_LENGTH_BYTES = 8
_BLOCK_BYTES = 1 << 20


class TensorFile(NamedTuple):
    """The content of `adapter_model.safetensors`."""

    tensors: dict[str, Tensor]
    hasher: "hashlib._Hash"  # SHA-256, which has been given the file's bytes


def read_config(folder: Path) -> dict[str, Any]:
    """Read `adapter_config.json`."""
    path = folder / "adapter_config.json"
    _check_file(path, _MAX_JSON_BYTES)
    return checkpoint.read_json(path)


def read_tensors(folder: Path) -> TensorFile:
    """Read `adapter_model.safetensors`."""
    path = folder / "adapter_model.safetensors"
    _check_file(path, memory_bytes() // 2)  # Loading needs a second copy.
    hasher = hashlib.sha256()
    try:
        # The tensors come from a copy in memory, so they are the very bytes that were hashed even
        # if the file changes. safetensors maps a file, but would copy `bytes` with the GIL held.
        with path.open("rb") as file, open_memory_file("adapter") as copy:
            if int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little") > _MAX_JSON_BYTES:
                raise ValueError(f"its header is larger than {_MAX_JSON_BYTES} bytes")
            file.seek(0)
            while block := file.read(_BLOCK_BYTES):
                hasher.update(block)
                copy.write(block)
            copy.flush()
            tensors = safetensors.torch.load_file(f"/proc/self/fd/{copy.fileno()}")
    except Exception as error:  # safetensors lets torch's errors through.
        raise StartupError(f"cannot read {path.name}: {first_line(error)}") from error
    return TensorFile(tensors=tensors, hasher=hasher)


def _check_file(path: Path, max_bytes: int) -> None:
    try:
        status = path.stat()
    except OSError as error:
        raise StartupError(f"cannot read {path.name}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise StartupError(f"cannot read {path.name}: it is not a regular file")
    if status.st_size > max_bytes:
        raise StartupError(f"cannot read {path.name}: it is larger than {max_bytes} bytes")
