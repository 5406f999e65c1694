"""Admission that protects the sequences that are already generating."""

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.policy import Order, Policy

# Reserving all of `max_tokens` would idle most of the pool. This much makes preemption rare.
_HEADROOM_TOKENS = 64
# A fill waits for two or three steps, which is longer than these few tokens take in place.
_MIN_FILL_TOKENS = 16
_SHARE_BESIDE_STREAMS = 4


def decode_policy(config: WorkerConfig, order: Order) -> Policy:
    """Prompts computed here, colocated or after a failed fill, must not stall others' streams."""
    return Policy(
        order=order,
        stages=config.pp_size,
        max_adapters=config.max_loras_per_batch,
        max_running=config.max_running_requests,
        prompt_budget=config.chunked_prefill_size,
        prompt_budget_beside_streams=max(1, config.chunked_prefill_size // _SHARE_BESIDE_STREAMS),
        score_budget=config.score_budget,
        headroom_tokens=_HEADROOM_TOKENS,
        # Branches over one prompt share only its whole pages, and must not each move the rest.
        min_fill_tokens=max(_MIN_FILL_TOKENS, config.page_size),
    )
