"""The interface through which the engine runs steps, on one rank or on several."""

from collections.abc import Collection
from typing import Protocol, TypeAlias

from splitserve.engine.pooler import OutputRow
from splitserve.engine.scheduling.slice import Slice
from splitserve.errors import SplitserveError
from splitserve.kernels.batch import Limits
from splitserve.request import Score

Output: TypeAlias = Score | OutputRow | SplitserveError
"""What a step gives for a position: a token with its logprob, a row to pool, or an error."""


class PendingStep(Protocol):
    """A step that has been launched, and whose outputs may not be ready."""

    def is_done(self) -> bool:
        """Return whether `wait` would return at once."""

    def wait(self) -> list[Output]:
        """Wait for the step, and return its outputs in the order of its slices.

        There is one for each of `Slice.output_positions`.
        """


class Executor(Protocol):
    """Runs steps in order. It is a `ModelRunner`, or with several ranks a `DistributedExecutor`."""

    max_steps_in_flight: int
    limits: Limits

    def launch(self, slices: Collection[Slice]) -> PendingStep:
        """Start a step, which may still be running when this returns."""

    def drain(self) -> None:
        """Wait for all the work that has been started, including that of a launch that failed."""
