"""What a request changes about its logits: penalties, biases, a least length and a grammar.

All of it is a function of the prompt and the output so far, so a resumed request replays it.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from splitserve.errors import InvalidRequestError
from splitserve.grammar.interface import Matcher, take_bit
from splitserve.request import Params, Request

_MOST_SECONDS, _SECONDS_FOR_EACH_MASK = 1.0, 0.01


@dataclass
class Edits:
    """The columns of `kernels.interface.Steering`, for one sequence."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    scales: "array[float]" = field(default_factory=lambda: array("f"))
    offsets: "array[float]" = field(default_factory=lambda: array("f"))


@dataclass
class Patience:
    """The time that a request's masks may still take, which all its branches share.

    Under an ambiguous grammar each mask takes longer than the last, and the whole batch waits.
    """

    seconds: float = _MOST_SECONDS

    def spend(self, seconds: float) -> None:
        self.seconds = min(_MOST_SECONDS, self.seconds + _SECONDS_FOR_EACH_MASK) - seconds
        self.check()

    def check(self) -> None:
        if self.seconds < 0:
            raise InvalidRequestError("the grammar is too ambiguous to follow in time")


class Steerer:
    """Only the runner touches it, once its sequence has been submitted."""

    def __init__(
        self, request: Request, matcher: Matcher | None, patience: Patience | None = None
    ) -> None:
        assert request.params
        self._params, self._matcher, self.edits = request.params, matcher, Edits()
        self.patience = patience or Patience()
        self._prompt_length = self._length = len(request.prompt)
        self._penalizes = _penalizes(self._params)
        self._bias = dict(self._params.logit_bias)
        self._counts: Counter[int] = Counter()
        self._slots: dict[int, int] = {}
        for token, bias in self._bias.items():
            self._edit(token, 1.0, bias)
        if self._params.repetition_penalty != 1:
            for token in set(request.prompt):
                self._edit(token, self._params.repetition_penalty, self._bias.get(token, 0.0))
        for token in request.output:
            self.advance(self._length + 1, token)

    @property
    def masks(self) -> bool:
        return self._matcher is not None or self._too_short

    def advance(self, length: int, last_token: int) -> None:
        """The sequence has this length. It is never more than one token ahead of the steerer."""
        if length == self._length:
            return
        self._length, params = length, self._params
        if self._matcher:
            self._matcher.accept(last_token)
        if self._penalizes:
            self._counts[last_token] += 1
            penalty = params.presence_penalty + params.frequency_penalty * self._counts[last_token]
            offset = self._bias.get(last_token, 0.0) - penalty
            self._edit(last_token, params.repetition_penalty, offset)

    def write_mask(self, words: NDArray[np.int32]) -> None:
        """A grammar knows nothing of end tokens, so it and the engine cannot disagree on them."""
        may_end = False
        if self._matcher:
            may_end = self._matcher.write_mask(words)
        else:
            words.fill(-1)
        displaced = [token for token in self._params.end_tokens if take_bit(words, token)]
        if may_end and not (self._too_short and words.any()):
            for token in self._params.end_tokens:
                words.view(np.uint8)[token >> 3] |= 1 << (token & 7)
        elif not np.count_nonzero(words):
            field = "stop_token_ids" if displaced else None
            raise InvalidRequestError(
                f"no token{' outside stop_token_ids' * bool(field)} can continue the grammar", field
            )

    @property
    def _too_short(self) -> bool:
        return self._length - self._prompt_length < self._params.min_tokens

    def _edit(self, token: int, scale: float, offset: float) -> None:
        edits, slot = self.edits, self._slots.setdefault(token, len(self._slots))
        if slot < len(edits.tokens):
            edits.scales[slot], edits.offsets[slot] = scale, offset
        else:
            edits.tokens.append(token)
            edits.scales.append(scale)
            edits.offsets.append(offset)


def needs_steering(request: Request) -> bool:
    params = request.params
    return params is not None and bool(
        request.grammar or params.min_tokens or params.logit_bias or _penalizes(params)
    )


def _penalizes(params: Params) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
