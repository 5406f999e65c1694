"""Runs a request on the fleet, and resumes it elsewhere when its decode worker is lost."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial

from splitserve.errors import NotFoundError, UnavailableError
from splitserve.gateway.attempt import Attempt, CallContext
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.cluster.generate_stream import Arrived, WorkerLostError
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.metrics import Metrics
from splitserve.request import Request, Trace

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1
_RESTART_WAIT_SECONDS = 60.0
# A request that kills its worker must not go on to kill them all.
_LOSSES_IN_A_ROW, _LOSSES = 3, 10


class Dispatcher:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet, self._metrics = fleet, metrics

    async def generate(
        self, wanted: Mapping[int, Request], call: CallContext
    ) -> AsyncGenerator[Arrived]:
        """Run branches over one prefix, until the caller has removed each from `wanted`.

        A request is a value, so after a lost worker it is submitted again with its output.
        """
        past, losses, in_a_row, waits = _Past(wanted), 0, 0, 0
        numerics = ""  # Only an equal worker continues with the same tokens.
        avoided: WorkerClient | None = None
        alive_at = 0.0  # After two losses, more may have died with them and not yet be missed.
        usable = partial(self._fleet.usable, "decode", adapter=next(iter(wanted.values())).adapter)
        while wanted:
            self._check_patience(waits, losses, in_a_row)
            decoders = usable(past.room_needed(wanted, call), numerics)
            decoders = [link for link in decoders if link.heard_at > alive_at]
            try:
                if not decoders:
                    self._check_adapter(next(iter(wanted.values())).adapter)
                    raise UnavailableError("no decode worker is ready")
                choice = [link for link in decoders if link is not avoided] or decoders
                with closing(Attempt(self._fleet, past.resume(wanted), choice, call)) as route:
                    avoided, its_numerics = route.link, route.link.exact_numerics
                    async with aclosing(route.stream(wanted)) as stream:
                        async for arrived in stream:
                            numerics, in_a_row, waits = its_numerics, 0, 0
                            outgrown = past.note(arrived, route.max_length)
                            if outgrown and usable(route.max_length + 1, numerics):
                                yield _unfinished(arrived, outgrown)
                                break
                            yield arrived
            except WorkerLostError:
                losses, in_a_row = losses + 1, in_a_row + 1
                alive_at = time.monotonic() if in_a_row > 1 else alive_at
                self._note_failover("lost", avoided)
            except UnavailableError:  # The worker is alive, and has turned the request away.
                if decoders and not waits:
                    self._note_failover("moved", avoided)
                waits += 1
                await asyncio.sleep(_RETRY_SECONDS)

    def _check_patience(self, waits: int, losses: int, in_a_row: int) -> None:
        if in_a_row >= _LOSSES_IN_A_ROW or losses >= _LOSSES:
            raise UnavailableError(f"{losses} decode workers were lost while serving this request")
        if self._fleet.stopped:
            raise UnavailableError("the server is shutting down")
        if waits * _RETRY_SECONDS > _RESTART_WAIT_SECONDS:
            raise UnavailableError(
                f"no decode worker took the request in {_RESTART_WAIT_SECONDS:g} s"
            )

    def _check_adapter(self, digest: str) -> None:
        if digest and all(own.digest != digest for own in self._fleet.adapters.current().values()):
            raise NotFoundError("the request's adapter has been unloaded", "model")

    def _note_failover(self, cause: str, link: WorkerClient | None) -> None:
        if link and not self._fleet.stopped:
            self._metrics.failovers.labels(cause).inc()
            logger.info(
                "resuming elsewhere", extra={"facts": {"cause": cause, "worker": link.address}}
            )


class _Past:
    """What earlier attempts have made of each branch."""

    def __init__(self, branches: Mapping[int, Request]) -> None:
        self._outputs = {branch: list(request.output) for branch, request in branches.items()}
        self._traces, self._began = dict.fromkeys(branches, Trace()), time.monotonic()
        self._earlier: dict[int, Trace] | None = None
        self._requests = dict(branches)

    def room_needed(self, wanted: Mapping[int, Request], call: CallContext) -> int:
        if call.open_ended:
            return max(map(self._length, wanted)) + 1
        return max(1, *(request.max_length - 1 for request in wanted.values()))

    def resume(self, wanted: Mapping[int, Request]) -> dict[int, Request]:
        elapsed_ms = (time.monotonic() - self._began) * 1e3
        first = self._earlier is None and elapsed_ms < _RETRY_SECONDS * 1e3
        self._earlier = {b: _padded(self._traces[b], elapsed_ms) for b in wanted if not first}
        return {branch: _resumed(wanted[branch], self._outputs[branch]) for branch in wanted}

    def note(self, arrived: Arrived, max_length: int) -> list[int]:
        """Returns the branches that have ended only because their worker's room has."""
        for branch, tokens in arrived.items():
            if earlier := (self._earlier or {}).get(branch):
                tokens[:] = [replace(each, trace=_joined(earlier, each.trace)) for each in tokens]
            self._outputs[branch] += [token.id for token in tokens]
            self._traces[branch] = tokens[-1].trace
        return [
            branch
            for branch, tokens in arrived.items()
            if tokens[-1].finish == "length"
            and self._length(branch) == max_length < self._requests[branch].max_length
        ]

    def _length(self, branch: int) -> int:
        return len(self._requests[branch].prompt) + len(self._outputs[branch])


def _unfinished(arrived: Arrived, branches: list[int]) -> Arrived:
    for branch in branches:
        arrived[branch][-1] = replace(arrived[branch][-1], finish=None)
    return arrived


def _resumed(request: Request, output: list[int]) -> Request:
    """The prompt's scores have come with the first token."""
    return replace(request, output=tuple(output), scoring=None if output else request.scoring)


def _padded(trace: Trace, elapsed_ms: float) -> Trace:
    """The time that no worker has accounted for was spent waiting for one."""
    worked_ms = trace.prefill_ms + trace.transfer_ms + trace.decode_ms
    return replace(trace, queue_ms=round(max(trace.queue_ms, elapsed_ms - worked_ms), 3))


def _joined(earlier: Trace, later: Trace) -> Trace:
    """Times and movement add up. The prompt keeps its first account."""
    sums = {name: round(value + getattr(later, name), 3) for name, value in vars(earlier).items()}
    first = earlier if earlier.computed else later
    account = {name: own for name, own in vars(first).items() if name.startswith("cached")}
    return replace(Trace(**sums), computed=first.computed, **account)
