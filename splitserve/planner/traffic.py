"""Makes requests to simulate, in the form of a trace, and chooses how finely to simulate them."""

import statistics
from random import Random

from splitserve.bench.figures import Goal
from splitserve.bench.trace import BLOCK_TOKENS, Entry
from splitserve.common.arithmetic import ceil_div

_LENGTH_SPREAD = 0.5  # Lengths are uniform within this share of their mean.
_MIN_PAGE_SIZE = 16
_PAGES_PER_PROMPT = 16  # Larger pages are quicker to simulate, and round the lengths up more.
_MAX_GRAIN = 16
_MAX_DELAY_SHARE = 0.15  # of the goal for a first token that the grain may add
_MIN_OUTPUT_GRAINS = 8


def poisson(
    rng: Random,
    *,
    rate: float,
    num_requests: int,
    input_length: int,
    output_length: int,
    start_seconds: float = 0,
) -> list[Entry]:
    """Return requests that arrive at random, `rate` a second, and share no prefix."""

    def around(mean: int) -> int:
        return max(1, round(mean * rng.uniform(1 - _LENGTH_SPREAD, 1 + _LENGTH_SPREAD)))

    entries = []
    seconds = start_seconds
    for _ in range(num_requests):
        seconds += rng.expovariate(rate)
        length = around(input_length)
        hash_ids = tuple(rng.getrandbits(31) for _ in range(ceil_div(length, BLOCK_TOKENS)))
        entries.append(Entry(1e3 * seconds, length, around(output_length), hash_ids))
    return entries


def choose_grain(entries: list[Entry], goal: Goal) -> int:
    """Return the coarsest `Setup.grain` that leaves the latencies and the lengths about right."""
    for_delay = _MAX_DELAY_SHARE * goal.first_token_ms / (2 * goal.per_token_ms)
    for_length = statistics.fmean(entry.output_length for entry in entries) / _MIN_OUTPUT_GRAINS
    return _power_of_two_within(min(_MAX_GRAIN, for_delay, for_length))


def choose_page_size(entries: list[Entry]) -> int:
    """Return the largest `Setup.page_size` that is small beside the prompts."""
    length = statistics.fmean(entry.input_length for entry in entries)
    return max(_MIN_PAGE_SIZE, _power_of_two_within(min(BLOCK_TOKENS, length / _PAGES_PER_PROMPT)))


def _power_of_two_within(limit: float) -> int:
    return 1 << (max(1, int(limit)).bit_length() - 1)
