"""How much work a worker has, and how much it has done.

A worker reports both records in its `InfoResponse`, so their fields are named as in the proto.
"""

from collections.abc import Collection
from dataclasses import dataclass

from splitserve.common.rates import Rates
from splitserve.engine.scheduling import pacing
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus


@dataclass(frozen=True)
class WorkerLoad:
    """The work that a worker has at one moment."""

    waiting: int  # sequences that are queued or filling
    running: int
    backlog_tokens: int  # prompt tokens that are still to be computed or fetched
    retained_pages: int  # pages that are evicted last, for programs
    backlog_seconds: float  # the time that the prompt tokens to be computed here will take
    stream_step_seconds: float  # the time of a step of its streams alone, or 0 if it has none
    prompt_share: float  # of its time that prompts may take, while the streams keep their gap


@dataclass
class WorkerTotals:
    """Counters over a worker's whole life. Each prompt token counts once, by where it came from."""

    cache_tokens: int = 0  # prompt tokens found in the prefix cache
    peer_tokens: int = 0  # prompt tokens fetched from other workers
    computed_tokens: int = 0  # prompt tokens computed here
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # draft tokens that equalled what was sampled
    host_tokens: int = 0  # prompt tokens loaded from the host tier
    storage_tokens: int = 0  # prompt tokens loaded from the storage tier
    encoded_tokens: int = 0  # that the vision tower has made
    pixel_bytes: int = 0  # that gateways have sent


def measure_load(
    live: Collection[Sequence], cache: RadixCache, policy: Policy, rates: Rates
) -> WorkerLoad:
    """Return how much work the live sequences are.

    Any thread may call it. The engine's thread may change a sequence between any two reads, so the
    figures are approximate, and no read here may rely on an earlier one of the same attribute.
    """
    # Sequences whose first missing page is the same will share the work, so they count once.
    backlogs: dict[bytes | Sequence, int] = {}
    backlog_seconds: dict[bytes | Sequence, float] = {}
    for sequence in live:
        if sequence.num_computed_tokens >= sequence.prompt_length:
            continue
        page_hashes = sequence.page_hashes
        num_matched_pages = cache.num_matched_pages(page_hashes)
        num_present = max(sequence.num_computed_tokens, num_matched_pages * cache.page_size)
        key = page_hashes[num_matched_pages] if num_matched_pages < len(page_hashes) else sequence
        backlogs[key] = max(sequence.prompt_length - num_present, backlogs.get(key, 0))
        seconds = 0.0
        if not _is_computed_elsewhere(sequence, num_present):
            seconds = rates.prompt_seconds(num_present, sequence.prompt_length)
        backlog_seconds[key] = max(seconds, backlog_seconds.get(key, 0))
    running = [sequence for sequence in live if sequence.status is SequenceStatus.RUNNING]
    streams = [sequence for sequence in running if sequence.is_decoding]
    step_seconds = pacing.stream_seconds(rates, streams) if streams else 0
    return WorkerLoad(
        waiting=len(live) - len(running),
        running=len(running),
        backlog_tokens=sum(backlogs.values()),
        retained_pages=cache.num_retained_pages,
        backlog_seconds=sum(backlog_seconds.values()),
        stream_step_seconds=step_seconds,
        prompt_share=_prompt_share(policy, rates, step_seconds),
    )


def _is_computed_elsewhere(sequence: Sequence, num_present: int) -> bool:
    if sequence.status is SequenceStatus.RUNNING:
        return False
    num_missing = sequence.max_cached_tokens - num_present
    return any(
        source.computes and num_missing >= source.min_tokens for source in tuple(sequence.sources)
    )


def _prompt_share(policy: Policy, rates: Rates, step_seconds: float) -> float:
    if not step_seconds:
        return 1.0
    chunk_seconds = min(
        pacing.slack_seconds(policy, rates, step_seconds),
        rates.prompt_seconds(0, policy.prompt_budget_while_decoding),
    )
    return chunk_seconds / (chunk_seconds + step_seconds)
