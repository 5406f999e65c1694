"""One line of the GPU benchmark's report."""

import math
from typing import NamedTuple


class Figure(NamedTuple):
    """A measured value, and the bounds of its target if it has one."""

    name: str
    value: float
    unit: str
    at_least: float = 0
    below: float = math.inf

    @property
    def meets_target(self) -> bool:
        has_target = self.at_least > 0 or self.below < math.inf
        return not has_target or self.at_least <= self.value < self.below

    def __str__(self) -> str:
        target = ""
        if self.at_least:
            target += f" (target: {self.at_least} or more)"
        if self.below < math.inf:
            target += f" (target: under {self.below})"
        verdict = ""
        if target:
            verdict = "met" if self.meets_target else "MISSED"
        return f"{verdict:7} {self.name}: {self.value:.2f} {self.unit}{target}"
