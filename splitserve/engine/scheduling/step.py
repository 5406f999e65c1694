"""A step, which the scheduler makes and the model runner runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.slice import Slice


@dataclass(eq=False)
class Step:
    """The slices that go through the model in one forward pass, at most one for each sequence."""

    slices: dict[Sequence, Slice]
    start_time: float = 0
    # These release what sequences gave up while this step was in flight. It may still touch those
    # pages, so they are called when it is committed.
    deferred_releases: list[Callable[[], None]] = field(default_factory=list)

    def sample_indices(self) -> dict[Sequence, int]:
        """Return the index of each sequence's next token among the step's outputs."""
        indices = {}
        num_outputs = 0
        for sequence, slice_ in self.slices.items():
            num_outputs += slice_.num_outputs
            if slice_.sampling_params:
                indices[sequence] = num_outputs - 1
        return indices
