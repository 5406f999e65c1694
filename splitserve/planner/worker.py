"""A worker with the real scheduler and cache, whose steps only take time.

The scheduler counts in grains of tokens. The worker reports in real tokens and steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat

from splitserve.common.rates import Rates
from splitserve.config import STREAMING_CHUNK_DIVISOR, WorkerConfig
from splitserve.engine.scheduling import pacing
from splitserve.engine.scheduling.fill import Filler
from splitserve.engine.scheduling.load import measure_load
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Listener, Sequence, SequenceStatus
from splitserve.planner.clock import Clock
from splitserve.planner.setup import Setup
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, Score, Source
from splitserve.worker.policies import policy_for

_SAMPLED = Score(token=0, logprob=0)


@dataclass(frozen=True)
class _CoarsePolicy(Policy):
    """A policy in grains. One of its steps with streams stands for `grain` real ones."""

    grain: int = 1

    @property
    def short_prompt_tokens(self) -> int:
        return self.prompt_budget_while_decoding // self.grain


class SimulatedWorker:
    """Runs the engine's loop on a `Clock`: posted calls run between steps."""

    def __init__(
        self,
        role: str,
        setup: Setup,
        clock: Clock,
        make_filler: Callable[["SimulatedWorker"], Filler],
    ) -> None:
        self.role = role
        self._setup = setup
        self._clock = clock
        profile = setup.profile
        grain = setup.grain
        real = profile.rates
        self._rates_with_streams = Rates(
            step=real.step * grain,
            decode_token=real.decode_token * grain,
            decode_key=real.decode_key * grain**2,
            prompt_token=real.prompt_token * grain,
            prompt_key=real.prompt_key * grain**2,
        )
        self._rates_without_streams = self._rates_with_streams._replace(step=real.step)
        num_pages = max(1, profile.max_total_tokens // setup.page_size)
        self.scheduler = Scheduler(
            cache=RadixCache(num_pages, setup.page_size // grain),
            policy=self._policy(),
            filler=make_filler(self),
            clock=lambda: clock.now,
            rates=self._rates_with_streams,
        )
        self._live: dict[Sequence, None] = {}  # A set's order would differ from run to run.
        self._inbox: list[Callable[[], object]] = []
        self._is_awake = False
        self.has_news = True

    def submit(
        self, request: Request, listener: Listener, sources: list[Source], page_hashes: list[bytes]
    ) -> Sequence:
        """Queue a request."""
        sequence = self._new_sequence(request, listener, sources, page_hashes)
        self.post(lambda: self.scheduler.add(sequence))
        return sequence

    def lease_cached(
        self, request: Request, listener: Listener, page_hashes: list[bytes]
    ) -> Sequence:
        """Hold the cached pages of a prompt."""
        sequence = self._new_sequence(request, listener, [], page_hashes)
        self.post(lambda: self.scheduler.lease_cached(sequence))
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence, unless it has ended."""
        if sequence.status is not SequenceStatus.DONE:
            self.post(lambda: self.scheduler.cancel(sequence))

    def set_role(self, role: str) -> None:
        """Take a role."""
        self.role = role
        self.post(lambda: self.scheduler.change_policy(self._policy()))

    def post(self, action: Callable[[], object]) -> None:
        """Run an action between two steps."""
        self._inbox.append(action)
        if not self._is_awake:
            self._is_awake = True
            self._clock.after(0, self._loop)

    def info(self) -> pb.InfoResponse:
        """Return the fields of a real worker's report that a gateway decides by."""
        setup = self._setup
        scheduler = self.scheduler
        self._live = {item: None for item in self._live if item.status is not SequenceStatus.DONE}
        load = measure_load(self._live, scheduler.cache, scheduler.policy, self._rates_with_streams)
        load = replace(
            load,
            backlog_tokens=load.backlog_tokens * setup.grain,
            stream_step_seconds=load.stream_step_seconds / setup.grain,
        )
        target_gap = pacing.target_gap(scheduler.policy, self._rates_with_streams) / setup.grain
        return pb.InfoResponse(
            role=self.role,
            start_role=self.role,
            load=vars(load),
            pages=vars(scheduler.cache.counts()),
            page_size_tokens=setup.page_size,
            page_bytes=setup.page_size,  # So a link's bytes are tokens.
            max_running_requests=setup.profile.max_running_requests,
            chunk_tokens=setup.profile.chunked_prefill_size,
            target_gap_seconds=target_gap,
            rates=setup.profile.rates._asdict(),
            timing=pb.Timing(
                prompt_seconds=scheduler.timer.prompt_seconds,
                decode_seconds=scheduler.timer.decode_seconds,
            ),
        )

    def _policy(self) -> Policy:
        setup = self._setup
        chunk_size = setup.profile.chunked_prefill_size
        config = WorkerConfig(
            model="",
            page_size=setup.page_size // setup.grain,
            max_running_requests=setup.profile.max_running_requests,
            chunked_prefill_size=max(1, chunk_size // setup.grain),
            target_itl_ms=setup.target_itl_ms and setup.target_itl_ms * setup.grain,
        )
        policy = policy_for(self.role, config)
        divisor = STREAMING_CHUNK_DIVISOR if self.role == "decode" else 1
        return replace(
            _CoarsePolicy(**vars(policy), grain=setup.grain),
            prompt_budget_while_decoding=max(1, chunk_size // divisor),
            headroom_tokens=policy.headroom_tokens // setup.grain,
        )

    def _new_sequence(
        self, request: Request, listener: Listener, sources: list[Source], page_hashes: list[bytes]
    ) -> Sequence:
        page_size = self.scheduler.cache.page_size
        sequence = Sequence(request, listener, sources, page_hashes, page_size, self._clock.now)
        self._live[sequence] = None
        return sequence

    def _loop(self) -> None:
        self.has_news = True
        actions = self._inbox
        self._inbox = []
        for action in actions:
            action()
        step = self.scheduler.schedule()
        self._deliver()
        if step:
            work = pacing.work_of_step(step.slices.values())
            rates = self._rates_with_streams if work.decode_tokens else self._rates_without_streams
            self._clock.after(rates.seconds(work), lambda: self._finish_step(rates))
        elif self._inbox:
            self._clock.after(0, self._loop)
        else:
            self._is_awake = False

    def _finish_step(self, rates: Rates) -> None:
        self.scheduler.timer.rates = rates
        self.scheduler.commit(repeat(_SAMPLED))
        self.scheduler.timer.rates = self._rates_with_streams
        self._deliver()
        self._loop()

    def _deliver(self) -> None:
        for listener, event in self.scheduler.take_events():
            listener(event)
