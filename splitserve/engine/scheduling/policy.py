"""The choices that make the one engine a prefill worker or a decode worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from splitserve.engine.scheduling.sequence import Sequence

Order: TypeAlias = Callable[[Sequence, float], tuple[float, ...]]
"""A sort key for a sequence at a time. The smallest is admitted and computed first."""


def arrival_order(sequence: Sequence, now: float) -> tuple[float, ...]:
    return (sequence.arrived,)


@dataclass(frozen=True)
class Policy:
    order: Order
    max_running: int
    prompt_budget: int  # prompt tokens in one step
    prompt_budget_beside_streams: int  # the same, in a step that others' next tokens wait for
    score_budget: int  # prompt tokens scored in one step, each of which takes a row of logits
    headroom_tokens: int  # admission leaves room for each sequence to generate this many more
    min_fill_tokens: int  # fewer missing tokens than this are computed in place
    stages: int = 1  # of a pipeline, each of which needs a step of its own to be busy
    max_adapters: int = 0  # among the admitted sequences

    def ranked(self, sequences: list[Sequence], now: float) -> list[Sequence]:
        return sorted(sequences, key=lambda each: self.order(each, now))
