"""Runs a request on the fleet, and resumes it elsewhere when its decode worker is lost.

A `Request` holds everything that decides the answer. So to resume one, the gateway submits it again
with the output that it has so far.
"""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace

from splitserve.errors import UnavailableError
from splitserve.gateway.attempt import Attempt, CallContext
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import TokensByChoice, WorkerLostError
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.retries import RETRY_SECONDS, Retries
from splitserve.request import Request, Token, Trace


class Dispatcher:
    """Runs one request to its end, with a new `Attempt` whenever it has to change workers.

    The request's choices share a prefix, and run on the same worker. `unfinished` maps each
    choice's index to its `Request`. The caller removes a choice when the choice has ended, since
    only the caller sees stop strings.
    """

    def __init__(
        self,
        unfinished: Mapping[int, Request],
        *,
        call: CallContext,
        fleet: Fleet,
        metrics: Metrics,
    ) -> None:
        self._unfinished = unfinished
        self._call = call
        self._fleet = fleet
        self._adapter = next(iter(unfinished.values())).adapter
        self._features = frozenset[str]().union(*(item.features for item in unfinished.values()))
        self._progress = _Progress(unfinished)
        # Once there is output, only a worker with the same numerics continues with the same tokens.
        self._numerics = ""
        self._retries = Retries(fleet, metrics, adapter=self._adapter, features=self._features)

    async def generate(self) -> AsyncGenerator[TokensByChoice]:
        """Yield the choices' tokens, from as many workers as it takes, until none is unfinished."""
        while self._unfinished:
            await self._call.time_slice.yield_if_over()
            self._retries.check()
            workers = self._candidate_workers()
            if not workers:
                await self._retries.wait_for_worker()
                continue
            try:
                with closing(self._start_attempt(workers)) as attempt:
                    numerics = attempt.worker.exact_numerics
                    async with aclosing(attempt.stream(self._unfinished)) as stream:
                        async for new_tokens in stream:
                            self._numerics = numerics
                            self._retries.record_progress()
                            outgrown = self._progress.record(new_tokens, attempt.max_length)
                            if outgrown and self._usable_workers(attempt.max_length + 1):
                                yield _without_finish(new_tokens, outgrown)
                                break  # The next attempt goes to a worker with a larger pool.
                            yield new_tokens
            except WorkerLostError:
                self._retries.record_loss()
            except UnavailableError:
                await self._retries.wait_after_refusal()

    def _usable_workers(self, length: int) -> list[WorkerClient]:
        return self._fleet.usable(
            "decode",
            length=length,
            numerics=self._numerics,
            adapter=self._adapter,
            features=self._features,
        )

    def _candidate_workers(self) -> list[WorkerClient]:
        """Return the decode workers that the next attempt may choose from."""
        length = self._progress.length_needed(self._unfinished, open_ended=self._call.open_ended)
        return self._retries.candidates(self._usable_workers(length))

    def _start_attempt(self, workers: list[WorkerClient]) -> Attempt:
        requests = self._progress.resume(self._unfinished)
        attempt = Attempt(self._fleet, requests, decode_workers=workers, call=self._call)
        self._retries.last_worker = attempt.worker
        return attempt


class _Progress:
    """The output and the trace of each choice, over all the attempts so far."""

    def __init__(self, requests: Mapping[int, Request]) -> None:
        self._requests = dict(requests)
        self._outputs = {choice: list(request.output) for choice, request in requests.items()}
        self._last_tokens: dict[int, Token] = {}
        self._earlier_traces: dict[int, Trace] = {}  # as they were when this attempt began
        self._started_at = time.monotonic()
        self._num_attempts = 0

    def length_needed(self, unfinished: Mapping[int, Request], *, open_ended: bool) -> int:
        """Return the sequence length that a worker must take to continue these choices."""
        if open_ended:
            return max(map(self._length, unfinished)) + 1
        # A sequence's last token is never run, so it needs no place in the pool.
        return max(1, *(request.max_length - 1 for request in unfinished.values()))

    def resume(self, unfinished: Mapping[int, Request]) -> dict[int, Request]:
        """Begin an attempt, and return its requests, each with its output so far."""
        elapsed_seconds = time.monotonic() - self._started_at
        # A first attempt that did not wait for a worker has nothing to add to its tokens' traces.
        if self._num_attempts or elapsed_seconds >= RETRY_SECONDS:
            self._earlier_traces = {
                choice: _with_waiting_time(self._trace(choice), elapsed_seconds * 1e3)
                for choice in unfinished
            }
        self._num_attempts += 1
        return {
            choice: _with_output(request, self._outputs[choice])
            for choice, request in unfinished.items()
        }

    def record(self, new_tokens: TokensByChoice, worker_max_length: int) -> list[int]:
        """Record new tokens, and add the earlier attempts' traces to each token's, in place.

        Return the choices that have ended only because they reached their worker's length limit.
        """
        outgrown = []
        for choice, tokens in new_tokens.items():
            if earlier := self._earlier_traces.get(choice):
                tokens[:] = [
                    replace(token, trace=_combine_traces(earlier, token.trace)) for token in tokens
                ]
            self._outputs[choice] += [token.id for token in tokens]
            self._last_tokens[choice] = tokens[-1]
            if (
                tokens[-1].finish == "length"
                and self._length(choice) == worker_max_length
                and worker_max_length < self._requests[choice].max_length
            ):
                outgrown.append(choice)
        return outgrown

    def _trace(self, choice: int) -> Trace:
        token = self._last_tokens.get(choice)
        return token.full_trace if token else Trace()

    def _length(self, choice: int) -> int:
        return len(self._requests[choice].prompt) + len(self._outputs[choice])


def _without_finish(new_tokens: TokensByChoice, choices: list[int]) -> TokensByChoice:
    """Take the finish reason off the last token of these choices, in place."""
    for choice in choices:
        new_tokens[choice][-1] = replace(new_tokens[choice][-1], finish=None)
    return new_tokens


def _with_output(request: Request, output: list[int]) -> Request:
    # The prompt's logprobs come with the first token, so they are not asked for again.
    scoring = None if output else request.scoring
    return replace(request, output=tuple(output), scoring=scoring)


def _with_waiting_time(trace: Trace, elapsed_ms: float) -> Trace:
    """Return the trace with any elapsed time that no worker accounts for added to `queue_ms`."""
    working_ms = trace.prefill_ms + trace.transfer_ms + trace.decode_ms
    return replace(trace, queue_ms=round(max(trace.queue_ms, elapsed_ms - working_ms), 3))


def _combine_traces(earlier: Trace, later: Trace) -> Trace:
    """Add up the traces of two attempts.

    The cached and computed tokens must still sum to the prompt's length, so they are those of the
    first attempt that ran the prompt.
    """
    sums = {name: round(value + getattr(later, name), 3) for name, value in vars(earlier).items()}
    first = earlier if earlier.computed else later
    return replace(
        Trace(**sums),
        computed=first.computed,
        cached=first.cached,
        cached_host=first.cached_host,
        cached_storage=first.cached_storage,
        recomputed=first.recomputed,
        image_tokens=first.image_tokens,
    )
