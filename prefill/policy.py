"""A prefill worker's scheduling policy, and the order that serves cached prefixes first."""

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.policy import Order, Policy
from splitserve.engine.scheduling.sequence import Sequence

MAX_OVERTAKE_SECONDS = 10.0
# The first item of a sort key.
_OVERDUE = 0
_NOT_OVERDUE = 1


def longest_prefix_first(sequence: Sequence, now: float) -> tuple[float, ...]:
    """Return a sort key that puts the longest cached prefix first, to use it before it is evicted.

    A sequence that has waited for `MAX_OVERTAKE_SECONDS` goes ahead of all newer ones, so none
    starves.
    """
    if now - sequence.arrival_time >= MAX_OVERTAKE_SECONDS:
        return _OVERDUE, sequence.arrival_time
    return _NOT_OVERDUE, -sequence.num_matched_tokens, sequence.arrival_time


def prefill_policy(config: WorkerConfig, order: Order) -> Policy:
    """Return the policy of a prefill worker.

    A prompt gets all its pages when it is admitted and never grows, so it needs no headroom.
    The worker has streams only if it has been a decode worker.
    """
    return Policy(
        order=order,
        num_stages=config.pp_size,
        max_adapters=config.max_loras_per_batch,
        max_running=config.max_running_requests,
        prompt_budget=config.chunked_prefill_size,
        prompt_budget_while_decoding=config.chunked_prefill_size,
        score_budget=config.score_budget,
        headroom_tokens=0,
        min_fill_tokens=config.page_size,
        target_gap_seconds=config.target_gap_seconds,
    )
