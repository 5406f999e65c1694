"""The interface between a program and the server that runs its calls."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from splitserve.common.image_marks import marks_in
from splitserve.common.transcript import Turns
from splitserve.lang.expressions import Gen, Select


@dataclass(frozen=True)
class Call:
    """One `gen` or `select`, with the text that comes before it."""

    turns: Turns
    step: Gen | Select  # with the run's defaults filled in
    memory: Any  # what the back end put in the result of the call before, or None
    forked: bool = False  # This is a branch's first call, so its siblings have the same `memory`.


@dataclass(frozen=True)
class Progress:
    """New text from a call that is still running."""

    text: str
    meta_info: Callable[[], dict[str, Any]] = dict  # built only if someone asks


@dataclass(frozen=True)
class Result:
    """The outcome of a call."""

    values: list[str]  # `n` of them. The first is added to the program's text.
    meta_infos: list[dict[str, Any]]  # one for each value
    memory: Any = None  # for the branch's next call
    thoughts: Sequence[str] = ()  # for each value, the reasoning that has been taken out of it


@dataclass(eq=False)
class Session:
    """One run of a program, as its back end sees it."""

    retention_seconds: float
    num_api_spec_tokens: int | None
    cache_salt: str | None
    model: str | None  # an adapter's name
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    image_urls: dict[str, str] = field(default_factory=dict, repr=False)  # by their marks
    has_work: bool = True  # true between the back end's `begin` and `end`
    cancelled: threading.Event = field(default_factory=threading.Event)
    _stop_callbacks: set[Callable[[], object]] = field(default_factory=set)

    def images_in(self, turns: Turns) -> dict[str, str]:
        """Return the URL of each image that some turns have, by its mark."""
        return {mark: self.image_urls[mark] for mark in marks_in(turns, self.image_urls)}

    def cancel(self) -> None:
        """Stop every request of this run that is in progress."""
        self.cancelled.set()
        for stop in self._stop_callbacks.copy():
            stop()

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` when the block ends, or as soon as the program is cancelled."""
        self._stop_callbacks.add(stop)
        try:
            if self.cancelled.is_set():
                stop()
            yield
        finally:
            self._stop_callbacks.discard(stop)
            stop()


class Backend(ABC):
    """A server that runs programs' calls. Its methods are called from many threads."""

    def batches(self, calls: Sequence[Call]) -> list[list[int]]:
        """Split calls into batches for `run`, and return each batch as a list of indices.

        Several calls come together only if they are the first calls of one fork's branches.
        """
        return [[index] for index in range(len(calls))]

    @abstractmethod
    def run(self, calls: list[Call], session: Session) -> Iterator[tuple[int, Progress | Result]]:
        """Run a batch of calls, and yield their events, each with its call's index.

        A call's last event is its result, which has all the text, streamed or not.
        """

    @abstractmethod
    def render(self, turns: Turns) -> str:
        """Return the turns as the text that the model sees."""

    def begin(self, session: Session) -> None:  # noqa: B027
        """Take note that a program has started, or has been given more work after `end`."""

    def end(self, session: Session) -> None:  # noqa: B027
        """Take note that a program has finished or failed, so its resources can be released."""

    def flush_cache(self) -> None:
        """Drop the server's cached prefixes."""
        raise NotImplementedError(f"{type(self).__name__} cannot flush a cache")

    def get_server_info(self) -> dict[str, Any]:
        """Return the server's description of itself."""
        raise NotImplementedError(f"{type(self).__name__} has no server info")


_default: Backend | None = None


def set_default_backend(backend: Backend) -> None:
    """Set the back end for programs that are run without `backend=`."""
    global _default
    _default = resolve_backend(backend)


def resolve_backend(backend: Backend | None) -> Backend:
    """Return the back end that was given, or else the default one."""
    backend = backend or _default
    if backend is None:
        raise ValueError("there is no back end: call set_default_backend, or give backend=")
    if not isinstance(backend, Backend):
        raise TypeError(f"a back end is a RuntimeEndpoint, an Engine or an OpenAI, not {backend!r}")
    return backend


def flush_cache(backend: Backend | None = None) -> None:
    """Drop the cached prefixes of a back end, or of the default one."""
    resolve_backend(backend).flush_cache()


def get_server_info(backend: Backend | None = None) -> dict[str, Any]:
    """Return the `/server_info` of a back end, or of the default one."""
    return resolve_backend(backend).get_server_info()
