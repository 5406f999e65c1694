"""What passes from the scheduler to the runner, and back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.engine.sequence import Sequence
from splitserve.request import Params


@dataclass(frozen=True)
class Slice:
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int
    pages: list[int]
    sample: Params | None  # how to draw the next token, if this slice reaches it

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False)
class Step:
    slices: dict[Sequence, Slice]
    # References dropped while the step was in flight. It may still touch those pages.
    inherited: list[list[int]] = field(default_factory=list)


class Sampled(NamedTuple):
    token: int
    logprob: float
