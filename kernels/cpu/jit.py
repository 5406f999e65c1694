"""How the kernels are compiled and cached, and what the target processor offers."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
from numba.core.registry import cpu_target

# Types that exist only inside compiled code.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Float32: TypeAlias = Any
Array: TypeAlias = Any

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
_ARM = platform.machine() in ("aarch64", "arm64")
HAS_FMA = _ARM or "+fma" in _FEATURES
HAS_FLOAT16 = _ARM or "+f16c" in _FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES

# No kernel allocates, so reference counting is off. Division by zero gives inf, as in torch.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only other compiled functions call."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It is cached on disk with all that it calls."""
    outer, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())
    try:
        return numba.njit(**_OPTIONS, cache=True)(function)
    finally:
        numba.config.CACHE_DIR = outer


def _cache_folder() -> Path:
    # numba notices a change only in the entry point's own file, so name the folder after all.
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "interface.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = home / "splitserve" / "kernels" / digest[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="splitserve-kernels-"))
    return folder
