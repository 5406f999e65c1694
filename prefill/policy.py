"""Cache-aware admission."""

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.policy import Order, Policy
from splitserve.engine.scheduling.sequence import Sequence

MAX_OVERTAKE_SECONDS = 10.0


def longest_prefix_first(sequence: Sequence, now: float) -> tuple[float, ...]:
    """Use cached prefixes before they are evicted. A request that has waited long goes first."""
    if now - sequence.arrived >= MAX_OVERTAKE_SECONDS:
        return 0, sequence.arrived
    return 1, -sequence.matched, sequence.arrived


def prefill_policy(config: WorkerConfig, order: Order) -> Policy:
    """A prompt gets all its pages when it is admitted and never grows, so none is preempted."""
    return Policy(
        order=order,
        stages=config.pp_size,
        max_adapters=config.max_loras_per_batch,
        max_running=config.max_running_requests,
        prompt_budget=config.chunked_prefill_size,
        prompt_budget_beside_streams=config.chunked_prefill_size,
        score_budget=config.score_budget,
        headroom_tokens=0,
        min_fill_tokens=config.page_size,
    )
