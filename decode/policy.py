"""A decode worker's scheduling policy, which protects the sequences that are already generating."""

from splitserve.config import STREAMING_CHUNK_DIVISOR, WorkerConfig
from splitserve.engine.scheduling.policy import Order, Policy

# Reserving all of `max_tokens` would idle most of the pool. This much makes preemption rare.
_HEADROOM_TOKENS = 64
# A fill takes two or three steps, which is longer than computing this few tokens here.
_MIN_FILL_TOKENS = 16


def decode_policy(config: WorkerConfig, order: Order) -> Policy:
    """Return the policy of a decode worker.

    The worker computes a prompt itself if a gateway has placed it here, or a fill has failed. It
    then uses small chunks, so that the other sequences' tokens are not held up.
    """
    return Policy(
        order=order,
        num_stages=config.pp_size,
        max_adapters=config.max_loras_per_batch,
        max_running=config.max_running_requests,
        prompt_budget=config.chunked_prefill_size,
        prompt_budget_while_decoding=max(1, config.chunked_prefill_size // STREAMING_CHUNK_DIVISOR),
        score_budget=config.score_budget,
        headroom_tokens=_HEADROOM_TOKENS,
        # Branches of one prompt share only its full pages, and must not each fetch the rest.
        min_fill_tokens=max(_MIN_FILL_TOKENS, config.page_size),
        target_gap_seconds=config.target_gap_seconds,
        computes_leases=False,
        lends_cores=bool(config.core_table),
    )
