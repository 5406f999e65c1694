"""Finds the smallest split fleet, and the smallest colocated one, that meet a goal."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from splitserve.bench.figures import Goal
from splitserve.bench.trace import Entry
from splitserve.planner import traffic
from splitserve.planner.fleet import Outcome, simulate
from splitserve.planner.setup import Profile, Setup

_PATIENCE = 4  # A client leaves after this many times its goal for the first token.
_TARGET_GAP_SHARE = 0.95  # of the goal for later tokens, which rounding would otherwise just miss
_RATIO_STEP_DIVISOR = 10  # Ratios are tried in steps of a tenth of the fleet.


class Trial(NamedTuple):
    """One simulated fleet, and how it did."""

    num_prefill: int
    num_decode: int
    attainment: float  # the share of the requests that met the goal
    first_token_p50_ms: float
    per_token_p50_ms: float

    @property
    def num_workers(self) -> int:
        """The size of the fleet."""
        return self.num_prefill + self.num_decode


class Search:
    """Simulates fleets for one traffic. `on_trial` hears of each as it ends."""

    def __init__(
        self, entries: list[Entry], profile: Profile, goal: Goal, on_trial: Callable[[Trial], None]
    ) -> None:
        self.setup = Setup(
            profile=profile,
            num_prefill=0,
            num_decode=1,
            target_itl_ms=_TARGET_GAP_SHARE * goal.per_token_ms,
            page_size=traffic.choose_page_size(entries),
            grain=traffic.choose_grain(entries, goal),
        )
        self.trials: dict[tuple[int, int], Trial] = {}
        self._entries = entries
        self._goal = goal
        self._on_trial = on_trial
        self._prefill_share = 0.5  # of the best split so far

    def smallest(self, *, split: bool, attainment: float, max_workers: int) -> Trial | None:
        """Return the smallest fleet in which this share of requests meet the goal, if any does."""
        best_of = self._best_split if split else lambda size: self._try(0, size)
        too_few = 1 if split else 0
        size = min(max(too_few + 1, self._first_guess()), max_workers)
        if size <= too_few:
            return None
        while (trial := best_of(size)).attainment < attainment:
            if size == max_workers:
                return None
            too_few = size
            size = min(2 * size, max_workers)
        while trial.num_workers - too_few > 1:
            middle = best_of((too_few + trial.num_workers) // 2)
            if middle.attainment >= attainment:
                trial = middle
            else:
                too_few = middle.num_workers
        return trial

    def _first_guess(self) -> int:
        """Return about how many workers the prompts alone would keep busy, with no cache."""
        rates = self.setup.profile.rates
        entries = self._entries
        seconds = sum(rates.prompt_seconds(0, entry.input_length) for entry in entries)
        return math.ceil(seconds / max(1, (entries[-1].timestamp - entries[0].timestamp) / 1e3))

    def _best_split(self, size: int) -> Trial:
        """Return the best ratio for a size, by climbing from the last one that was found."""
        start = min(max(1, round(self._prefill_share * size)), size - 1)
        best = self._try(start, size - start)
        stride = max(1, size // _RATIO_STEP_DIVISOR)
        for step in (stride, -stride):
            while 0 < best.num_prefill + step < size and best.attainment < 1:
                trial = self._try(best.num_prefill + step, best.num_decode - step)
                if trial.attainment <= best.attainment:
                    break
                best = trial
        self._prefill_share = best.num_prefill / size
        return best

    def _try(self, num_prefill: int, num_decode: int) -> Trial:
        key = num_prefill, num_decode
        if key not in self.trials:
            setup = replace(self.setup, num_prefill=num_prefill, num_decode=num_decode)
            outcome = simulate(self._entries, setup, _PATIENCE * self._goal.first_token_ms / 1e3)
            self.trials[key] = _summarize(setup, outcome, self._goal)
            self._on_trial(self.trials[key])
        return self.trials[key]


def _summarize(setup: Setup, outcome: Outcome, goal: Goal) -> Trial:
    return Trial(
        num_prefill=setup.num_prefill,
        num_decode=setup.num_decode,
        attainment=outcome.attainment(goal),
        first_token_p50_ms=statistics.median(timing.first_token_ms for timing in outcome.timings),
        per_token_p50_ms=statistics.median(timing.per_token_ms for timing in outcome.timings),
    )
