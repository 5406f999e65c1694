"""How much work a worker has, and how much it has done.

A worker reports both records in its `InfoResponse`, so their fields are named as in the proto.
"""

from collections.abc import Collection
from dataclasses import dataclass

from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus


@dataclass(frozen=True)
class WorkerLoad:
    """The work that a worker has at one moment."""

    waiting: int  # sequences that are queued or filling
    running: int
    backlog_tokens: int  # prompt tokens that are still to be computed or fetched
    retained_pages: int  # pages that are evicted last, for programs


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


def measure_load(live: Collection[Sequence], cache: RadixCache) -> WorkerLoad:
    """Return how much work the live sequences are.

    Any thread may call it. The engine's thread may change a sequence between any two reads, so the
    figures are approximate, and no read here may rely on an earlier one of the same attribute.
    """
    # Sequences whose first missing page is the same will share the work, so they count once.
    backlogs: dict[bytes | Sequence, int] = {}
    for sequence in live:
        if sequence.num_computed_tokens >= sequence.prompt_length:
            continue
        page_hashes = sequence.page_hashes
        num_matched_pages = cache.num_matched_pages(page_hashes)
        num_present = max(sequence.num_computed_tokens, num_matched_pages * cache.page_size)
        key = page_hashes[num_matched_pages] if num_matched_pages < len(page_hashes) else sequence
        backlogs[key] = max(sequence.prompt_length - num_present, backlogs.get(key, 0))
    num_running = sum(sequence.status is SequenceStatus.RUNNING for sequence in live)
    return WorkerLoad(
        waiting=len(live) - num_running,
        running=num_running,
        backlog_tokens=sum(backlogs.values()),
        retained_pages=cache.num_retained_pages,
    )
