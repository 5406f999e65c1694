"""The scheduling choices that make the one engine a prefill worker or a decode worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from splitserve.engine.scheduling.sequence import Sequence

Order: TypeAlias = Callable[[Sequence, float], tuple[float, ...]]
"""Gives a sequence's sort key, from it and the current time. The smallest key is served first."""


def arrival_order(sequence: Sequence, now: float) -> tuple[float, ...]:
    """Return the sort key for first come, first served."""
    return (sequence.arrival_time,)


@dataclass(frozen=True)
class Policy:
    """The order in which the scheduler serves sequences, and its limits on a step."""

    order: Order
    max_running: int  # the places for sequences in a step
    prompt_budget: int  # prompt tokens in one step
    prompt_budget_while_decoding: int  # the same, while decoding sequences wait for each step
    score_budget: int  # prompt logprobs in one step, each of which takes a row of logits
    headroom_tokens: int  # Admission leaves pages for each sequence to generate this many more.
    min_fill_tokens: int  # Fewer missing tokens than this are computed here, not fetched.
    num_stages: int = 1  # pipeline stages, each of which needs a step of its own to be busy
    max_adapters: int = 0  # different LoRA adapters among the admitted sequences
    target_gap_seconds: float | None = None  # between a stream's tokens: see pacing.py
    computes_leases: bool = True  # whether other workers may have their prompts computed here
    lends_cores: bool = False  # whether other workers use its cores while it is idle

    @property
    def short_prompt_tokens(self) -> int:
        """So few tokens take only one step, and so are not worth waiting for another worker."""
        return self.prompt_budget_while_decoding

    def in_order(self, sequences: list[Sequence], now: float) -> list[Sequence]:
        """Return the sequences sorted, with the one to serve first at the front."""
        return sorted(sequences, key=lambda sequence: self.order(sequence, now))
