"""What passes from the scheduler to the runner."""

from dataclasses import dataclass, field

from splitserve.engine.scheduling.sequence import Sequence, Slice


@dataclass(eq=False)
class Step:
    slices: dict[Sequence, Slice]
    # References dropped while the step was in flight. It may still touch those pages.
    inherited: list[list[int]] = field(default_factory=list)

    def sample_indices(self) -> dict[Sequence, int]:
        """Which of the step's outputs is each sequence's next token."""
        indices, outputs = {}, 0
        for sequence, part in self.slices.items():
            outputs += len(part.output_positions)
            if part.sample:
                indices[sequence] = outputs - 1
        return indices
