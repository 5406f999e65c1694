"""What passes from the scheduler to the runner, and back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.engine.sequence import Sequence, Slice


@dataclass(eq=False)
class Step:
    slices: dict[Sequence, Slice]
    # References dropped while the step was in flight. It may still touch those pages.
    inherited: list[list[int]] = field(default_factory=list)


class Sampled(NamedTuple):
    token: int
    logprob: float
