"""Plays requests on simulated workers, behind the real router, placer and balancer."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

from splitserve.bench.figures import Goal
from splitserve.bench.trace import BLOCK_TOKENS, Entry
from splitserve.common.arithmetic import ceil_div
from splitserve.common.page_hash import hash_pages
from splitserve.config import GatewayConfig
from splitserve.engine.scheduling.sequence import Event
from splitserve.gateway.cluster.balancer import Balancer, Sample
from splitserve.gateway.cluster.placement import Placer, Prompt, Route
from splitserve.gateway.cluster.reports import outlook_of, sample_of
from splitserve.gateway.cluster.router import Router
from splitserve.planner.clock import Clock
from splitserve.planner.fills import SimulatedFiller
from splitserve.planner.setup import Setup
from splitserve.planner.worker import SimulatedWorker
from splitserve.request import Request, SamplingParams, Source, Token

_REPORT_SECONDS = 0.1
_IDLE_REPORTS = 2  # after a worker's last news, by when the router has forgotten what it expected
_BALANCE_SECONDS = 1.0
_GREEDY = SamplingParams(
    max_tokens=1, temperature=0, top_p=1, top_k=0, seed=0, end_tokens=frozenset()
)


@dataclass
class Timing:
    """One request's latencies. They stay infinite if it failed, or its client gave up."""

    arrival_seconds: float
    first_token_ms: float = math.inf
    per_token_ms: float = math.inf

    def meets(self, goal: Goal) -> bool:
        """Return whether the request counts toward goodput."""
        return self.first_token_ms <= goal.first_token_ms and self.per_token_ms <= goal.per_token_ms


@dataclass
class Outcome:
    """What a simulation has measured."""

    timings: list[Timing] = field(default_factory=list)
    role_changes: list[tuple[float, str]] = field(default_factory=list)  # when, and to which role

    def attainment(self, goal: Goal) -> float:
        """Return the share of the requests that met a goal."""
        return sum(timing.meets(goal) for timing in self.timings) / len(self.timings)


def simulate(entries: list[Entry], setup: Setup, patience_seconds: float = math.inf) -> Outcome:
    """Play requests to their ends. A client leaves if it has no token after `patience_seconds`."""
    return _Fleet(setup, patience_seconds).run(entries)


class _Fleet:
    """A gateway and its workers."""

    def __init__(self, setup: Setup, patience_seconds: float) -> None:
        self._setup = setup
        self._patience_seconds = patience_seconds
        self._clock = Clock()
        self._router = Router()
        self._placer = Placer(self._router)
        self._balancer = Balancer(
            GatewayConfig.min_prefill_workers, GatewayConfig.min_decode_workers
        )
        self._outcome = Outcome()
        self._workers: dict[str, SimulatedWorker] = {}
        make_filler = partial(
            SimulatedFiller,
            workers=self._workers,
            clock=self._clock,
            seconds_per_token=setup.grain / setup.profile.link_tokens_per_second,
        )
        for index, role in enumerate(
            ["prefill"] * setup.num_prefill + ["decode"] * setup.num_decode
        ):
            self._workers[str(index)] = SimulatedWorker(role, setup, self._clock, make_filler)
            self._router.reset(str(index), role)
        self._links = dict.fromkeys(self._workers, setup.profile.link_tokens_per_second)
        self._samples: dict[str, Sample] = {}
        self._reports_left = dict.fromkeys(self._workers, 0)
        self._num_unfinished = 0
        self._num_open = 0
        self._is_reporting = False

    def run(self, entries: list[Entry]) -> Outcome:
        self._num_unfinished = len(entries)
        self._report()
        if self._setup.elastic:
            self._balance()
        for entry in entries:
            seconds = (entry.timestamp - entries[0].timestamp) / 1e3
            self._clock.after(seconds, partial(self._arrive, entry))
        self._clock.run()
        return self._outcome

    def _arrive(self, entry: Entry) -> None:
        setup = self._setup
        if entry.input_length + entry.output_length > setup.profile.max_total_tokens:
            self._outcome.timings.append(Timing(self._clock.now))  # A gateway refuses it.
            self._num_unfinished -= 1
            return
        if not self._is_reporting:
            self._is_reporting = True
            self._clock.after(_REPORT_SECONDS, self._report)
        request = _request_for(entry, setup.grain)
        page_hashes = hash_pages(b"", request.prompt, setup.page_size // setup.grain)
        decode_addresses = self._addresses("decode")
        (decode,) = self._router.rank(decode_addresses, page_hashes, setup.page_size)
        route = self._placer.route(
            Prompt(page_hashes, setup.page_size, len(request.prompt) * setup.grain),
            decode,
            prefill_addresses=self._addresses("prefill"),
            peer_addresses=decode_addresses,
            follows_load=setup.placement == "load",
        )
        self._submit(request, page_hashes, self._workers[decode.address], route)

    def _submit(
        self, request: Request, page_hashes: list[bytes], worker: SimulatedWorker, route: Route
    ) -> None:
        clock = self._clock
        grain = self._setup.grain
        timing = Timing(clock.now)
        self._outcome.timings.append(timing)
        is_open = True
        self._num_open += 1

        def close() -> None:
            nonlocal is_open
            is_open = False
            route.close()
            self._num_open -= 1
            self._num_unfinished -= 1

        def listen(event: Event) -> None:
            if not is_open:
                return
            if not isinstance(event, Token):
                close()
                return
            elapsed_ms = 1e3 * (clock.now - timing.arrival_seconds)
            if timing.first_token_ms == math.inf:
                timing.first_token_ms = elapsed_ms
                route.finish_prompt()
            if event.finish:
                num_gaps = (request.max_length - len(request.prompt) - 1) * grain
                timing.per_token_ms = (elapsed_ms - timing.first_token_ms) / max(1, num_gaps)
                close()

        def give_up() -> None:
            if is_open and timing.first_token_ms == math.inf:
                worker.cancel(sequence)
                close()

        sources = [_in_grains(source, grain) for source in route.sources]
        sequence = worker.submit(request, listen, sources, page_hashes)
        if self._patience_seconds < math.inf:
            clock.after(self._patience_seconds, give_up)

    def _addresses(self, role: str) -> list[str]:
        return [address for address, worker in self._workers.items() if worker.role == role]

    def _report(self) -> None:
        for address, worker in self._workers.items():
            if worker.has_news:
                worker.has_news = False
                self._reports_left[address] = 1 + _IDLE_REPORTS
            if self._reports_left[address]:
                self._reports_left[address] -= 1
                self._take_report(address, worker)
        self._is_reporting = bool(self._num_open) or any(self._reports_left.values())
        if self._is_reporting:
            # Little changes within a few simulated steps, and reports are slow to simulate.
            seconds = max(_REPORT_SECONDS, 2 * self._setup.grain * self._setup.profile.rates.step)
            self._clock.after(seconds, self._report)

    def _take_report(self, address: str, worker: SimulatedWorker) -> None:
        info = worker.info()
        changes = worker.scheduler.cache.take_changes()
        self._router.set_role(address, info.role)
        self._router.update(
            address,
            added=[page_hash for page_hash, is_cached in changes.items() if is_cached],
            removed=[page_hash for page_hash, is_cached in changes.items() if not is_cached],
            num_sequences=info.load.waiting + info.load.running,
            num_backlog_tokens=info.load.backlog_tokens,
        )
        if outlook := outlook_of(info):
            self._placer.update(address, outlook._replace(links=self._links))
        if self._setup.elastic:
            self._samples[address] = sample_of(info)

    def _balance(self) -> None:
        self._balancer.observe(dict(self._samples), self._clock.now)
        for address, role in self._balancer.changes().items():
            worker = self._workers[address]
            worker.set_role(role)
            self._take_report(address, worker)
            self._outcome.role_changes.append((self._clock.now, role))
        if self._num_unfinished:
            self._clock.after(_BALANCE_SECONDS, self._balance)


def _request_for(entry: Entry, grain: int) -> Request:
    """Return a request in grains of tokens. Each token of its prompt is its block's id."""
    tokens: list[int] = []
    for hash_id in entry.hash_ids:
        tokens += [hash_id % 2**32] * (BLOCK_TOKENS // grain)
    prompt = tuple(tokens[: ceil_div(entry.input_length, grain)])
    num_gaps = round(max(0, entry.output_length - 1) / grain)
    return Request(prompt, namespace=b"", params=replace(_GREEDY, max_tokens=1 + num_gaps))


def _in_grains(source: Source, grain: int) -> Source:
    return replace(
        source,
        cached_tokens=source.cached_tokens and source.cached_tokens // grain,
        prefix_sources=tuple(_in_grains(prefix, grain) for prefix in source.prefix_sources),
        min_tokens=source.min_tokens // grain,
    )
