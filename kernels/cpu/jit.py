"""How the kernels are compiled and cached, and what the target processor offers."""

import contextlib
import copy
import fcntl
import functools
import hashlib
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numba
from numba.core import caching
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target

# Types that exist only inside compiled code.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Float32: TypeAlias = Any
Array: TypeAlias = Any

_TARGET = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = set(_TARGET[2].split(","))
_ARM = platform.machine() in ("aarch64", "arm64")
HAS_FMA = _ARM or "+fma" in _FEATURES
HAS_FLOAT16 = _ARM or "+f16c" in _FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES

# No kernel allocates, so reference counting is off. Division by zero gives inf, as in torch.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_LONGEST_WAIT_SECONDS = 60


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only other compiled functions call."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True, pipeline_class=_ForLinking)(function)


class _ForLinking(Compiler):
    """Only an entry point is optimized as a whole and turned into machine code.

    numba would do both for a kernel, and again for each level of its callers.
    """

    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _Unfinished(target.codegen(), "kernel"), *rest)


class _Unfinished(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """numba would store an address in the machine code, for Python objects that none uses."""
        codegen = copy.copy(self._codegen)
        codegen.set_env = lambda *_: None
        return codegen


def entry_point(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It is cached on disk with all that it calls."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    load_or_compile = dispatcher.compile

    def in_turn(signature: Any) -> Any:
        """Workers start together: one compiles, and the others then find its result."""
        variant = hashlib.sha256(f"{signature} {_TARGET}".encode()).hexdigest()[:16]
        with _turn(_cache_folder() / f"{function.__name__}-{variant}.lock"):
            return load_or_compile(signature)

    dispatcher._cache, dispatcher.compile = _Cache(function), in_turn
    return dispatcher


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """It only saves work, so a holder that is frozen, or a disk without locks, stops nobody."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            file = held.enter_context(path.open("a"))
            while not _try_to_lock(file) and time.monotonic() < deadline:
                time.sleep(0.02)
        yield


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Locator(caching.InTreeCacheLocator):
    """Equal sources share their compiled code, wherever and whenever they were installed."""

    def get_cache_path(self) -> str:
        return str(_cache_folder())

    def get_source_stamp(self) -> str:
        return _cache_folder().name


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator, *caching.CompileResultCacheImpl._locator_classes)


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl


@functools.cache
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
