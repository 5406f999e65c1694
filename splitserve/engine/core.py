"""The engine's loop, and the calls that other threads make to it.

The loop has a thread of its own, which alone changes the scheduler and the cache. Other threads
post functions to its inbox, and it runs them between steps. What they read directly must be safe
to read at any moment: a single value, a list that only grows, or a dict in a single operation.
"""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar, get_args

from splitserve.engine.executor import Executor, PendingStep
from splitserve.engine.images.queue import ImageQueue
from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.pooler import Pooler
from splitserve.engine.runner import Vocabulary
from splitserve.engine.scheduling.load import WorkerLoad, measure_load
from splitserve.engine.scheduling.radix_cache import PageCounts
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus
from splitserve.engine.scheduling.step import Step
from splitserve.errors import InvalidRequestError, SplitserveError, UnavailableError, first_line
from splitserve.request import NO_PRECEDENCE, PoolingMode, Precedence, Request, Retention, Source

logger = logging.getLogger(__name__)
T = TypeVar("T")
_DRAINING_MESSAGE = "the worker is draining"


@dataclass(eq=False)
class Reservation:
    """Requests that the worker has accepted, and will submit later.

    They count as load, keep their adapter loaded, and may still be submitted during a drain.
    """

    num_requests: int
    num_prompt_tokens: int  # that are still to be computed or fetched
    adapter: str
    fail: Callable[[SplitserveError], None]
    arrival_time: float


class EngineCore:
    """Takes requests, runs steps on its own thread, and sends each request's events to a listener.

    Call its methods on the event loop that calls `run`. Listeners are called there too.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        max_length: int,
        vocabulary: Vocabulary,
        images: ImageQueue | None = None,
    ) -> None:
        self.images = images  # None without a vision tower
        self.scheduler = scheduler
        self.max_length = max_length  # the most tokens that one sequence can have in the pool
        self.draining = False  # While it is set, new requests are refused.
        self.stuck = False  # The worker's watchdog sets it while a step takes too long.
        # Replaced whole, so that probes read it without waiting for a step.
        self.page_counts: PageCounts = scheduler.cache.counts()
        self.state_page_counts: PageCounts = scheduler.table.states.pool.counts()
        self.first_sources: list[Source] = []  # tried for a fill before a request's own sources
        self.adapters: set[str] = set()  # digests of the LoRA adapters that new requests may use
        # Each is called with the results of the caches' `take_changes`, and when new pixels are
        # wanted.
        self.cache_listeners: list[Callable[[dict[bytes, bool]], None]] = []

        self._executor = executor
        self._vocabulary = vocabulary
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._pending_steps: deque[PendingStep] = deque()  # one for each step in flight
        self._live: set[Sequence] = set()  # Those that have ended stay until it is next read.
        self._reservations: set[Reservation] = set()
        self._stopping = False
        self._reported_wants: object = None

    def check(self, request: Request, num_checked_tokens: int = 0) -> None:
        """Raise if a request would stall the queue or make a kernel read out of bounds.

        A worker checks this itself, because it cannot rely on the sender to have done so. The first
        `num_checked_tokens` of the prompt have passed already, as part of another request.
        """
        self._check_kind(request)
        if request.images and not self.images:
            raise InvalidRequestError("this worker has no vision tower")
        if request.images and self.images:
            self.images.check(request)
        params = request.params
        # The last token that is sampled is never computed, so it takes no place in the pool.
        num_uncomputed = 0 if params is None else 1
        max_computed_tokens = request.max_length - num_uncomputed
        if not request.prompt or max_computed_tokens > self.max_length:
            raise InvalidRequestError(
                f"this worker serves 1 to {self.max_length} tokens, not {request.max_length}"
            )
        if len(request.prompt) + len(request.output) > max_computed_tokens:
            raise InvalidRequestError("the request has no tokens left to generate")
        token_ids = request.prompt[num_checked_tokens:] + request.output
        if params:
            sequences = params.token_sequences
            if params.allowed_tokens == frozenset() or not all(sequences):
                raise InvalidRequestError("a list of allowed, banned or marker tokens is empty")
            # An id beyond the tokenizer's is never sampled, so it would leave the mask empty.
            closing = params.thought_limit.closing if params.thought_limit else ()
            num_real_ids = self._vocabulary.num_real_ids
            if max(chain(params.allowed_tokens or (), closing), default=0) >= num_real_ids:
                raise InvalidRequestError(f"allowed or forced tokens must be below {num_real_ids}")
            biased_tokens = [token for token, _ in params.logit_bias]
            token_ids += (*params.end_tokens, *biased_tokens)
            token_ids += tuple(chain.from_iterable(sequences))
        if scoring := request.scoring:
            token_ids += scoring.targets
            if scoring.end > len(request.prompt) - num_uncomputed:
                raise InvalidRequestError("only positions of the prompt can be scored")
        if request.pooling:
            token_ids += request.pooling.label_tokens
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocabulary.size):
            raise InvalidRequestError(f"token ids must be below {self._vocabulary.size}")

    def reserve(self, reservation: Reservation) -> None:
        """Accept requests that will be submitted later, or raise if they cannot be."""
        self._check_is_available(reservation.adapter)
        self._reservations.add(reservation)
        if reservation.adapter:
            self.post(self.scheduler.table.reserved_adapters.update, [reservation.adapter])

    def end_reservation(self, reservation: Reservation) -> None:
        """Undo `reserve`, unless that has been done."""
        if reservation not in self._reservations:
            return
        self._reservations.remove(reservation)
        if reservation.adapter:
            self.post(self.scheduler.table.reserved_adapters.subtract, [reservation.adapter])

    def submit(
        self,
        request: Request,
        listener: Listener,
        sources: Iterable[Source] = (),
        logits_processor: LogitsProcessor | None = None,
        page_hashes: Iterable[bytes] = (),
        retention: Retention | None = None,
        job: Hashable = None,
        reservation: Reservation | None = None,
        snapshot_places: Iterable[int] = (),
        precedence: Precedence = NO_PRECEDENCE,
    ) -> Sequence:
        """Queue a request that has passed `check`, and return its sequence.

        `sources` are the workers that its pages may be fetched from. `page_hashes` are any hashes
        of its first pages that the caller has, so that a prefix that several requests share is
        hashed only once. The requests of one API call have equal `job`s.
        """
        if reservation:
            # Its requests arrived together, but their times must still say which is first.
            reservation.arrival_time = math.nextafter(reservation.arrival_time, math.inf)
        else:
            self._check_is_available(request.adapter)
        sequence = Sequence(
            request=request,
            listener=listener,
            sources=[*self.first_sources, *sources],
            page_hashes=list(page_hashes),
            page_size=self.scheduler.cache.page_size,
            now=reservation.arrival_time if reservation else time.monotonic(),
            logits_processor=logits_processor,
            job=job,
            pooler=Pooler(request) if request.pooling else None,
            precedence=precedence,
        )
        sequence.retention = retention
        self._live.add(sequence)
        self.want_snapshots(sequence, snapshot_places)
        self.post(self.scheduler.add, sequence)
        return sequence

    def want_snapshots(self, sequence: Sequence, places: Iterable[int]) -> None:
        """Have a sequence take snapshots after these numbers of pages, unless it is too late."""
        if new_places := set(places) - sequence.snapshot_places:
            self.post(self.scheduler.table.states.want_snapshots, sequence, new_places)

    def lease_cached(self, request: Request, listener: Listener) -> Sequence:
        """Hold the cached pages of a prompt, for another worker to read, until `cancel`."""
        self._check_is_available(adapter="")
        sequence = Sequence(
            request=request,
            listener=listener,
            sources=[],
            page_hashes=[],
            page_size=self.scheduler.cache.page_size,
            now=time.monotonic(),
        )
        self._live.add(sequence)
        self.post(self.scheduler.lease_cached, sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence and release its pages, unless it has already ended."""
        self._live.discard(sequence)
        if sequence.status is not SequenceStatus.DONE:
            self.post(self.scheduler.cancel, sequence)

    def fail_all(self) -> None:
        """Fail every live request as unavailable, so that it is retried on another worker."""
        for reservation in list(self._reservations):
            reservation.fail(UnavailableError(_DRAINING_MESSAGE))
        for sequence in self._live_sequences():
            self.post(self.scheduler.table.fail, sequence, UnavailableError(_DRAINING_MESSAGE))

    def release_program(self, program: str) -> None:
        """Stop retaining the pages of a program that has ended."""
        self.post(self.scheduler.table.release_program, program)

    def live(self) -> set[Sequence | Reservation]:
        """Return the sequences and reservations that have neither ended nor been cancelled."""
        return self._live_sequences() | self._reservations

    def load(self) -> WorkerLoad:
        """Return how much work the engine has, without waiting for a step."""
        scheduler = self.scheduler
        live = self._live_sequences()
        load = measure_load(live, scheduler.cache, scheduler.policy, scheduler.timer.rates)
        reserved = self._reservations
        return replace(
            load,
            backlog_seconds=load.backlog_seconds
            + (self.images.backlog_seconds if self.images else 0),
            waiting=load.waiting + sum(item.num_requests for item in reserved),
            backlog_tokens=load.backlog_tokens + sum(item.num_prompt_tokens for item in reserved),
        )

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Run a function on the engine's thread between two steps, in the order of posting."""
        self._inbox.put(partial(function, *args))

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """Run a function on the engine's thread, as `post` does, and return its result.

        Cancelling the wait does not cancel the call.
        """
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self.post(lambda: result.set_result(function(*args)))
        return await asyncio.wrap_future(result)

    async def run(self) -> None:
        """Run the engine's thread until cancelled. Raise whatever that thread raises."""
        try:
            await asyncio.to_thread(self._loop, asyncio.get_running_loop())
        finally:
            self._stopping = True
            self._wake()

    def _check_kind(self, request: Request) -> None:
        """Raise unless the model has the output that a request of this kind needs."""
        pooling = request.pooling
        needs_logits = request.params or request.scoring or (pooling and pooling.label_tokens)
        if needs_logits and not self._vocabulary.has_logits:
            raise InvalidRequestError(
                "this model has no LM head, so it cannot generate: use /v1/embeddings or /v1/rerank"
            )
        if not pooling:
            return
        if not needs_logits and not self._vocabulary.num_extra_columns:
            raise InvalidRequestError("the worker's checkpoint declares no pooling")
        if pooling.mode not in get_args(PoolingMode) or pooling.start >= len(request.prompt):
            raise InvalidRequestError(f"the worker cannot apply {pooling} to this prompt")

    def _check_is_available(self, adapter: str) -> None:
        if adapter and adapter not in self.adapters:
            raise UnavailableError("the worker does not have the request's adapter")
        if self.draining:
            raise UnavailableError(_DRAINING_MESSAGE)

    def _live_sequences(self) -> set[Sequence]:
        self._live = {
            sequence for sequence in self._live if sequence.status is not SequenceStatus.DONE
        }
        return self._live

    def _wake(self) -> None:
        """Make the loop go round once more, even if it is idle."""
        self.post(lambda: None)

    def _loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Schedule, launch and commit steps until stopped. This is the engine's thread."""
        threading.current_thread().name = "engine"
        while not self._stopping:
            # Only what has been posted by now, or a stream of calls would hold up the steps.
            for _ in range(self._inbox.qsize()):
                self._run_posted_function()
            step = self.scheduler.schedule()
            if step:
                self._launch(step)
            is_encoding = bool(self.images and self.images.plan())
            is_idle = not self._pending_steps and not is_encoding
            # The next step is scheduled while the device runs this one, so wait only if we must.
            while self._pending_steps and (not step or is_encoding or self._should_commit_now()):
                self._commit_oldest()
            self._report(event_loop)
            if self.images and is_encoding:
                self.images.encode(step)
            if is_idle:
                self._run_posted_function()

    def _run_posted_function(self) -> None:
        """Run the next function in the inbox, waiting for one if it is empty."""
        function = self._inbox.get()
        function()

    def _should_commit_now(self) -> bool:
        """Return whether the limit on steps in flight is reached, or the oldest is already done."""
        is_full = len(self._pending_steps) == self._executor.max_steps_in_flight
        return is_full or self._pending_steps[0].is_done()

    def _launch(self, step: Step) -> None:
        """Start a step. If that raises, only the step's own requests fail."""
        try:
            self._pending_steps.append(self._executor.launch(step.slices.values()))
        except Exception as error:
            logger.exception("a step failed")
            while self._pending_steps:
                self._commit_oldest()
            self._executor.drain()  # The step's pages are about to be freed.
            self.scheduler.fail_step(SplitserveError(f"a step failed: {first_line(error)}"))
            self._wake()  # Other sequences may be able to run now.

    def _commit_oldest(self) -> None:
        """Wait for the oldest step in flight, and commit it.

        An error that the device reports here leaves the device unusable, so it ends the worker.
        """
        self.scheduler.commit(self._pending_steps.popleft().wait())

    def _report(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Hand a step's events and cache changes to the event loop, all in one call."""
        self.page_counts = self.scheduler.cache.counts()
        state_pool = self.scheduler.table.states.pool
        if state_pool.capacity:
            self.state_page_counts = state_pool.counts()
        for counts in (self.page_counts, self.state_page_counts):
            if counts.held and not self.scheduler.table.may_hold_pages:
                logger.error("pages have leaked: %s with no request", counts)
        events = self.scheduler.take_events()
        cache_changes = self.scheduler.cache.take_changes() | state_pool.take_changes()
        cache_changes |= self.scheduler.table.images.take_changes()
        wants = self.images and self.images.wants
        if events or cache_changes or wants is not self._reported_wants:
            self._reported_wants = wants
            event_loop.call_soon_threadsafe(self._deliver, events, cache_changes)

    def _deliver(
        self, events: list[tuple[Listener, Event]], cache_changes: dict[bytes, bool]
    ) -> None:
        for listener, event in events:
            try:
                listener(event)
            except Exception:  # The other requests of the step must still get their events.
                logger.exception("an output could not be delivered")
        for cache_listener in self.cache_listeners:
            cache_listener(cache_changes)
