"""Decides which workers should change roles, so that each role has its share of the fleet.

Both kinds of work are measured in workers: how many it would keep busy. The best split is the one
at which the busier role is least busy. This has no clock and does no input or output, so a
simulation can drive it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

_SMOOTHING_SECONDS = 10.0
_MAX_PROMPT_BUSY_SHARE = 0.85  # Beyond this, a prefill worker's queue grows quickly.
# A full decode worker makes requests wait for whole replies to end. And its spare time is not lost,
# as it can compute prompts. So it gets more room than a prefill worker.
_MAX_FULLNESS = 0.5
_MAX_COLOCATED_PROMPT_DEMAND = 0.5
_SPARE_DECODER_WORTH = 0.5  # in prefill workers, since it computes prompts beside its streams
_MAX_BACKLOG_DEMAND = 0.5  # from one worker
_BACKLOG_SECONDS = 20.0  # A backlog counts as work that is to be done within this time.
# These keep roles from flapping. A fleet stays as it is while it has room to spare, or would gain
# little. After a change it waits, and for a long time it undoes that only for a large gain.
MIN_LOAD = 0.8
MIN_GAIN = 0.1
_PAUSE_SECONDS = 3.0
_MIN_GAIN_FOR_UNDOING = 0.35
_PAUSE_BEFORE_UNDOING_SECONDS = 20.0
_RECENT_SECONDS = 300.0
_MAX_SHARE_AT_ONCE = 1 / 8


class Sample(NamedTuple):
    """What the balancer needs of one worker's report."""

    role: str
    can_change: bool
    prompt_seconds: float  # These two are totals since the worker started.
    decode_seconds: float
    backlog_seconds: float
    # The most of its time that streams may add to the steps' fixed time, at its target gap.
    max_decode_share: float
    fullness: float  # the share of its places or its pool that replies need, whichever is more


class Demand(NamedTuple):
    """How many workers each kind of work would keep busy."""

    prefill: float = 0
    decode: float = 0

    def peak_load(self, num_prefill: int, num_decode: int) -> float:
        """Return the load of the busier role."""
        return max(self.loads(num_prefill, num_decode))

    def loads(self, num_prefill: int, num_decode: int) -> tuple[float, float]:
        """Return the load of each role, where 1 is as much as it should have."""
        if not num_decode:
            return 0, math.inf
        if not num_prefill:  # Prompts then slow the streams, so only a few are tolerable.
            return self.prefill / _MAX_COLOCATED_PROMPT_DEMAND, sum(self) / num_decode
        helpers = _SPARE_DECODER_WORTH * max(0, num_decode - self.decode)
        return self.prefill / (num_prefill + helpers), self.decode / num_decode


class Balancer:
    """Follows the demand on one fleet. Call `observe` about once a second, and then `changes`."""

    def __init__(self, min_prefill: int, min_decode: int) -> None:
        self.demand = Demand()
        self._min_prefill = min_prefill
        self._min_decode = min_decode
        self._samples: Mapping[str, Sample] = {}
        self._now = -math.inf
        self._known_from = math.inf  # when the demand has been watched for long enough
        self._last_taken = {"prefill": -math.inf, "decode": -math.inf}  # when a worker took each

    def observe(self, samples: Mapping[str, Sample], now: float) -> None:
        """Take the workers' latest samples, by address."""
        pairs = [
            (self._samples.get(address, sample), sample) for address, sample in samples.items()
        ]
        for earlier, sample in pairs:
            if sample.role != earlier.role:  # An operator or another gateway may have done it.
                self._last_taken[sample.role] = now
        if not self._samples:
            self._known_from = now + _SMOOTHING_SECONDS
        seconds = now - self._now
        if 0 < seconds < math.inf:
            weight = 1 - math.exp(-seconds / _SMOOTHING_SECONDS)
            latest = _demand(pairs, seconds)
            self.demand = Demand(
                prefill=self.demand.prefill + weight * (latest.prefill - self.demand.prefill),
                decode=self.demand.decode + weight * (latest.decode - self.demand.decode),
            )
        self._samples = samples
        self._now = now

    def changes(self) -> dict[str, str]:
        """Return the new role of each worker that should change now, by address."""
        num_prefill = sum(sample.role == "prefill" for sample in self._samples.values())
        num_more = self._wanted_prefill(num_prefill) - num_prefill
        role = "prefill" if num_more > 0 else "decode"
        others = {
            address: sample
            for address, sample in self._samples.items()
            if sample.role != role and sample.can_change
        }
        # Those with the least old work to finish are of use soonest.
        in_order = sorted(
            others, key=lambda key: (others[key].fullness, others[key].backlog_seconds)
        )
        return dict.fromkeys(in_order[: abs(num_more)], role)

    def _wanted_prefill(self, present: int) -> int:
        total = len(self._samples)
        most = max(0, total - self._min_decode)
        fewest = min(self._min_prefill, most)
        if not fewest <= present <= most:
            return min(max(present, fewest), most)

        def load(num_prefill: int) -> float:
            return self.demand.peak_load(num_prefill, total - num_prefill)

        best = min(range(fewest, most + 1), key=load)
        if load(present) < MIN_LOAD:
            return present
        gain = 1 - load(best) / load(present)
        if gain < self._min_gain(undone_role="decode" if best > present else "prefill"):
            return present
        max_changes = math.ceil(_MAX_SHARE_AT_ONCE * total)
        return min(max(best, present - max_changes), present + max_changes)

    def _min_gain(self, undone_role: str) -> float:
        """Return by what share a change away from this role must lower the load, if made now."""
        now = self._now
        since_taken = now - self._last_taken[undone_role]
        is_paused = now < max(self._known_from, max(self._last_taken.values()) + _PAUSE_SECONDS)
        if is_paused or since_taken < _PAUSE_BEFORE_UNDOING_SECONDS:
            return math.inf
        return _MIN_GAIN_FOR_UNDOING if since_taken < _RECENT_SECONDS else MIN_GAIN


def _demand(pairs: list[tuple[Sample, Sample]], seconds: float) -> Demand:
    """Return the demand between two rounds of samples. A restarted worker's totals have fallen."""
    prefill = 0.0
    decode = 0.0
    for earlier, later in pairs:
        prompt_share = max(0, later.prompt_seconds - earlier.prompt_seconds) / seconds
        # One huge prompt is a long backlog too, and more workers would not shorten it.
        backlog_share = min(_MAX_BACKLOG_DEMAND, later.backlog_seconds / _BACKLOG_SECONDS)
        prefill += prompt_share / _MAX_PROMPT_BUSY_SHARE + backlog_share
        decode_share = max(0, later.decode_seconds - earlier.decode_seconds) / seconds
        decode += max(decode_share / later.max_decode_share, later.fullness / _MAX_FULLNESS)
    return Demand(prefill, decode)
