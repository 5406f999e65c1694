"""What passes from the scheduler to the runner, and back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.engine.sequence import Sequence, Slice


@dataclass(eq=False)
class Step:
    slices: dict[Sequence, Slice]
    # References dropped while the step was in flight. It may still touch those pages.
    inherited: list[list[int]] = field(default_factory=list)

    def sample_indices(self) -> dict[Sequence, int]:
        sampled = (sequence for sequence, part in self.slices.items() if part.sample)
        return {sequence: index for index, sequence in enumerate(sampled)}


class Sampled(NamedTuple):
    token: int
    logprob: float
