"""How much a worker has to do, and what it has done."""

from collections.abc import Collection
from dataclasses import dataclass

from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus


@dataclass(frozen=True)
class Load:
    waiting: int
    running: int
    backlog_tokens: int  # of prompts, still to be computed or fetched
    retained_pages: int


@dataclass
class Totals:
    cache_tokens: int = 0
    peer_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_tokens: int = 0
    storage_tokens: int = 0


def measure(live: Collection[Sequence], cache: RadixCache) -> Load:
    """It only reads, so any thread may call it."""
    backlogs: dict[object, int] = {}  # Those that lack the same page will share the work.
    for sequence in live:
        if sequence.computed < sequence.prompt_length:
            depth = cache.depth(sequence.page_hashes)
            lacking = sequence.prompt_length - max(sequence.computed, depth * cache.page_size)
            key = sequence.page_hashes[depth] if depth < len(sequence.page_hashes) else sequence
            backlogs[key] = max(lacking, backlogs.get(key, 0))
    running = sum(sequence.status is SequenceStatus.RUNNING for sequence in live)
    return Load(len(live) - running, running, sum(backlogs.values()), cache.retained)
