"""A model of how long a worker's step takes: a fixed time, and a time for each unit of its work.

A worker fits the model to its own steps. Gateways place prompts by it, and `splitserve plan`
simulates workers with it.
"""

from operator import mul
from typing import NamedTuple

_LEARNING_RATE = 0.3
_MAX_SURPRISE = 4.0  # A step that a pause has stretched must not spoil the fit.
# The first guess is that attention costs as much as the rest of the model at these contexts.
_BREAK_EVEN_PROMPT_KEYS = 4096
_BREAK_EVEN_DECODE_KEYS = 1024


class Work(NamedTuple):
    """What some steps compute. A key is one earlier token that one token attends to."""

    steps: int = 0
    decode_tokens: int = 0
    decode_keys: int = 0
    prompt_tokens: int = 0
    prompt_keys: int = 0

    @classmethod
    def of_prompt(cls, start: int, end: int) -> "Work":
        """Return the work of a prompt's tokens from position `start` to `end`."""
        num_tokens = max(0, end - start)
        return cls(prompt_tokens=num_tokens, prompt_keys=num_tokens * (start + end) // 2)


class Rates(NamedTuple):
    """The seconds that one of each part of `Work` takes."""

    step: float
    decode_token: float
    decode_key: float
    prompt_token: float
    prompt_key: float

    @classmethod
    def guess(cls, *, step: float, token: float) -> "Rates":
        """Return rates to start from, given the times of an empty step and of one more token."""
        return cls(
            step=step,
            decode_token=token,
            decode_key=token / _BREAK_EVEN_DECODE_KEYS,
            prompt_token=token,
            prompt_key=token / _BREAK_EVEN_PROMPT_KEYS,
        )

    def seconds(self, work: Work) -> float:
        """Return the time that this work takes."""
        return float(sum(map(mul, self, work)))

    def prompt_seconds(self, start: int, end: int) -> float:
        """Return the time that a prompt's tokens from `start` to `end` add to their steps."""
        return self.seconds(Work.of_prompt(start, end))

    def fitted(self, work: Work, seconds: float) -> "Rates":
        """Return the rates moved toward one measurement.

        Each is scaled in proportion to its share of the prediction. So it stays positive, and a
        step without prompts says nothing of their rates.
        """
        predicted = self.seconds(work)
        surprise = min(max(seconds / predicted, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        exponent = _LEARNING_RATE / predicted
        pairs = zip(self, work, strict=True)
        return Rates._make(rate * surprise ** (exponent * rate * count) for rate, count in pairs)
