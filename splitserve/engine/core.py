"""The engine's thread. It alone touches the scheduler and the cache; others post to its inbox."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.runner import Launcher, Pending
from splitserve.engine.scheduling.load import Load, measure
from splitserve.engine.scheduling.radix_cache import PageCounts
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus
from splitserve.engine.scheduling.step import Step
from splitserve.errors import InvalidRequestError, SplitserveError, UnavailableError, first_line
from splitserve.request import Request, Retention, Source

logger = logging.getLogger(__name__)
T = TypeVar("T")
_DRAINING = "the worker is draining"


class EngineCore:
    """Its methods, and the listeners given to it, run on the event loop that calls `run`."""

    def __init__(
        self, scheduler: Scheduler, runner: Launcher, max_length: int, vocabulary: int
    ) -> None:
        self.scheduler, self._runner = scheduler, runner
        self.max_length, self._vocabulary = max_length, vocabulary
        # Replaced whole, so that probes read it without waiting for a step.
        self.pages: PageCounts = scheduler.cache.counts()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._launches: deque[Pending] = deque()  # one for each step in flight
        self._stopping = self.draining = self.stuck = False
        self._live: set[Sequence] = set()  # with some that have ended since it was last read
        self.first_sources: list[Source] = []  # tried before a request's own
        self.adapters: set[str] = set()  # the digests of those that a new request may use
        self.cache_listeners: list[Callable[[dict[bytes, bool]], None]] = []

    def submit(
        self,
        request: Request,
        listener: Listener,
        sources: Iterable[Source] = (),
        logits_processor: LogitsProcessor | None = None,
        page_hashes: Iterable[bytes] = (),
        retention: Retention | None = None,
    ) -> Sequence:
        """The request has passed `check`. Branches over one prefix share its `page_hashes`."""
        if request.adapter and request.adapter not in self.adapters:
            raise UnavailableError("the worker does not have the request's adapter")
        sources = [*self.first_sources, *sources]
        sequence = self._new_sequence(request, listener, sources, logits_processor, [*page_hashes])
        sequence.retention = retention
        self.post(self.scheduler.add, sequence)
        return sequence

    def lend(self, request: Request, listener: Listener) -> Sequence:
        sequence = self._new_sequence(request, listener, [], None, [])
        self.post(self.scheduler.lend, sequence)
        return sequence

    def live(self) -> set[Sequence]:
        self._live = {each for each in self._live if each.status is not SequenceStatus.DONE}
        return self._live

    def load(self) -> Load:
        return measure(self.live(), self.scheduler.cache)

    def turn_away_all(self) -> None:
        for sequence in self.live():
            self.post(self.scheduler.table.fail, sequence, UnavailableError(_DRAINING))

    def check(self, request: Request) -> None:
        """Refuse what would stall the queue or read out of bounds, whoever sent it."""
        tokens, length, params = request.prompt + request.output, request.max_length, request.params
        sampled_last = params is not None  # That token takes no room, as it is never computed.
        if not request.prompt or length - sampled_last > self.max_length:
            raise InvalidRequestError(
                f"this worker serves 1 to {self.max_length} tokens, not {length}"
            )
        if len(tokens) > length - sampled_last:
            raise InvalidRequestError("the request has no tokens left to generate")
        if params:
            tokens += (*params.end_tokens, *(token for token, _ in params.logit_bias))
        if scoring := request.scoring:
            tokens += scoring.targets
            if scoring.end > len(request.prompt) - sampled_last:
                raise InvalidRequestError("only positions of the prompt can be scored")
        if min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise InvalidRequestError(f"token ids must be below {self._vocabulary}")

    def cancel(self, sequence: Sequence) -> None:
        self._live.discard(sequence)
        if sequence.status is not SequenceStatus.DONE:
            self.post(self.scheduler.cancel, sequence)

    def release(self, program: str) -> None:
        self.post(self.scheduler.table.release_program, program)

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Run a function on the engine's thread between two steps, in the order of posting."""
        self._inbox.put(partial(function, *args))

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """Like `post`, with the result. Cancelling the wait does not cancel the call."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self.post(lambda: result.set_result(function(*args)))
        return await asyncio.wrap_future(result)

    async def run(self) -> None:
        """Serve until cancelled. Raises if the engine's thread does."""
        try:
            await asyncio.to_thread(self._loop, asyncio.get_running_loop())
        finally:
            self._stopping = True
            self.post(lambda: None)

    def _new_sequence(
        self,
        request: Request,
        listener: Listener,
        sources: list[Source],
        logits_processor: LogitsProcessor | None,
        page_hashes: list[bytes],
    ) -> Sequence:
        if self.draining:
            raise UnavailableError(_DRAINING)
        page_size = self.scheduler.cache.page_size
        sequence = Sequence(
            request, listener, sources, page_hashes, page_size, time.monotonic(), logits_processor
        )
        self._live.add(sequence)
        return sequence

    def _loop(self, outside: asyncio.AbstractEventLoop) -> None:
        threading.current_thread().name = "engine"
        while not self._stopping:
            while not self._inbox.empty():
                self._inbox.get()()
            if step := self.scheduler.schedule():
                self._launch(step)
            busy = bool(self._launches)
            # While the device runs a step the next is scheduled, so wait only if we must.
            while self._launches and (
                not step or len(self._launches) == self._runner.depth or self._launches[0].passed()
            ):
                self._commit()
            self._report(outside)
            if not busy:
                self._inbox.get()()

    def _launch(self, step: Step) -> None:
        try:
            self._launches.append(self._runner.launch(step.slices.values()))
        except Exception as error:
            logger.exception("a step failed")
            while self._launches:
                self._commit()
            self._runner.drain()  # Its pages are about to be freed.
            self.scheduler.fail_step(SplitserveError(f"a step failed: {first_line(error)}"))
            self.post(lambda: None)  # Others may be able to run now.

    def _commit(self) -> None:
        """An error that the device reports here has ruined its context, and ends the worker."""
        self.scheduler.commit(self._launches.popleft().wait())

    def _report(self, outside: asyncio.AbstractEventLoop) -> None:
        """Output leaves once a step, in one call."""
        self.pages = self.scheduler.cache.counts()
        if self.pages.held and not self.scheduler.table.pages_in_use:
            logger.error("pages have leaked: %s with no request", self.pages)
        events, changes = self.scheduler.take_events(), self.scheduler.cache.take_changes()
        if events or changes:
            outside.call_soon_threadsafe(self._deliver, events, changes)

    def _deliver(self, events: list[tuple[Listener, Event]], changes: dict[bytes, bool]) -> None:
        for listener, event in events:
            listener(event)
        for cache_listener in self.cache_listeners:
            cache_listener(changes)
