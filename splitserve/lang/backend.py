"""What a program needs of whatever runs its calls."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from splitserve.common.transcript import Turns
from splitserve.lang.expressions import Gen, Select


@dataclass(frozen=True)
class Call:
    turns: Turns
    step: Gen | Select  # with the run's defaults filled in
    memory: Any  # from the result of the call before it, or None
    forked: bool = False  # It is a branch's first, so other branches have the same memory.


@dataclass(frozen=True)
class Progress:
    text: str  # that is new
    meta: Callable[[], dict[str, Any]] = dict


@dataclass(frozen=True)
class Result:
    values: list[str]  # `n` of them. The first joins the program's text.
    metas: list[dict[str, Any]]
    memory: Any = None


@dataclass(eq=False)
class Session:
    """One run of a program, as its back end sees it."""

    retention_seconds: float
    speculated_tokens: int | None
    cache_salt: str | None
    model: str | None  # an adapter's name
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    has_work: bool = True
    cancelled: threading.Event = field(default_factory=threading.Event)
    _stops: set[Callable[[], object]] = field(default_factory=set)

    def cancel(self) -> None:
        self.cancelled.set()
        for stop in self._stops.copy():
            stop()

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` at the end, and at once if the program is cancelled."""
        self._stops.add(stop)
        try:
            if self.cancelled.is_set():
                stop()
            yield
        finally:
            self._stops.discard(stop)
            stop()


class Backend(ABC):
    """Its methods are called from many threads."""

    def batches(self, calls: Sequence[Call]) -> list[list[int]]:
        """Of calls that follow one fork: which go to `run` together."""
        return [[index] for index in range(len(calls))]

    @abstractmethod
    def run(self, calls: list[Call], session: Session) -> Iterator[tuple[int, Progress | Result]]:
        """Each call ends with its result. Text that no progress has given comes with that."""

    @abstractmethod
    def render(self, turns: Turns) -> str: ...

    def begin(self, session: Session) -> None:  # noqa: B027
        """A program has work."""

    def end(self, session: Session) -> None:  # noqa: B027
        """It has none left."""

    def flush_cache(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot flush a cache")

    def get_server_info(self) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} has no server info")


_default: Backend | None = None


def set_default_backend(backend: Backend) -> None:
    global _default
    _default = chosen(backend)


def chosen(backend: Backend | None) -> Backend:
    if (backend := backend or _default) is None:
        raise ValueError("there is no back end: call set_default_backend, or give backend=")
    if not isinstance(backend, Backend):
        raise TypeError(f"a back end is a RuntimeEndpoint, an Engine or an OpenAI, not {backend!r}")
    return backend


def flush_cache(backend: Backend | None = None) -> None:
    chosen(backend).flush_cache()


def get_server_info(backend: Backend | None = None) -> dict[str, Any]:
    return chosen(backend).get_server_info()
