"""What a request changes about its logits: penalties, biases, a least length and a grammar.

All of it is a function of the prompt and the output so far, so a resumed request replays it.
"""

import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.grammar.interface import Matcher, take_bit
from splitserve.request import Request, SamplingParams

_MAX_SECONDS, _SECONDS_FOR_EACH_MASK = 1.0, 0.01
_QUICK_MASK_SECONDS, _MAX_LAG_SECONDS = 0.002, 0.02


@dataclass
class RowEdits:
    """The columns of `kernels.interface.LogitEdits`, for one sequence."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    scales: "array[float]" = field(default_factory=lambda: array("f"))
    offsets: "array[float]" = field(default_factory=lambda: array("f"))

    def copy(self) -> "RowEdits":
        return RowEdits(self.tokens[:], self.scales[:], self.offsets[:])


@dataclass
class MaskTimeBudget:
    """The time that a request's masks may still take, which all its branches share.

    Under an ambiguous grammar each mask takes longer than the last, and the whole batch waits.
    """

    seconds: float = _MAX_SECONDS

    def spend(self, seconds: float) -> None:
        self.seconds = min(_MAX_SECONDS, self.seconds + _SECONDS_FOR_EACH_MASK) - seconds
        self.check()

    def check(self) -> None:
        if self.seconds < 0:
            raise InvalidRequestError("the grammar is too ambiguous to follow in time")


class LogitsProcessor:
    """Only the engine's thread touches it, once its sequence has been submitted."""

    def __init__(
        self,
        request: Request,
        matcher: Matcher | None,
        mask_time_budget: MaskTimeBudget | None = None,
    ) -> None:
        assert request.params
        self._params, self._matcher, self.edits = request.params, matcher, RowEdits()
        self.mask_time_budget = mask_time_budget or MaskTimeBudget()
        self._lag = 0.0  # the time that its grammar has lately taken, beyond that of quick masks
        self._prompt_length, self._output = len(request.prompt), list[int]()
        self._penalizes = _penalizes(self._params)
        self._bias = dict(self._params.logit_bias)
        self._counts: Counter[int] = Counter()
        self._slots: dict[int, int] = {}
        self._in_prompt = set(request.prompt if self._params.repetition_penalty != 1 else ())
        for token in (*self._bias, *self._in_prompt):
            self._count(token, 0)
        for token in request.output:
            self._push(token)

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def is_slow(self) -> bool:
        """Then a draft's masks would hold up the batch, and use up the request's patience."""
        return self._lag > _MAX_LAG_SECONDS

    def prepare(self, length: int, last_token: int, words: NDArray[np.int32]) -> bool:
        """Make the edits for the token after this one. Returns whether it also wrote a mask."""
        began = time.thread_time()
        self.mask_time_budget.check()
        self.advance(length, last_token)
        if masks := self.has_grammar or self._too_short:
            self.write_mask(words)
        took = time.thread_time() - began
        self._lag = max(0, self._lag + took - _QUICK_MASK_SECONDS)
        self.mask_time_budget.spend(took)
        return masks

    def forced(self, length: int, last_token: int) -> bytes:
        """What its grammar leaves no choice about. A fault here is met again by the step."""
        began = time.thread_time()
        try:
            self.advance(length, last_token)
            return self._matcher.forced() if self._matcher else b""
        except SplitserveError:
            return b""
        finally:
            self._lag += time.thread_time() - began

    def advance(self, length: int, last_token: int) -> None:
        """The sequence has this length, and the steerer has seen all its tokens but this last.

        Whatever it has seen beyond them was a draft, and is undone.
        """
        count = length - self._prompt_length
        seen = not count or self._output[count - 1 : count] == [last_token]
        if undone := self._output[count if seen else count - 1 :]:
            del self._output[-len(undone) :]
            if self._matcher:
                self._matcher.undo(len(undone))
            for token in undone if self._penalizes else ():
                self._count(token, -1)
        if not seen:
            self._push(last_token)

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
        return len(self._output) < self._params.min_tokens

    def _push(self, token: int) -> None:
        if self._matcher:
            self._matcher.accept(token)
        self._output.append(token)
        if self._penalizes:
            self._count(token, 1)

    def _count(self, token: int, change: int) -> None:
        params, count = self._params, self._counts[token] + change
        self._counts[token] = count
        penalty = params.presence_penalty + params.frequency_penalty * count if count else 0.0
        scale = params.repetition_penalty if count or token in self._in_prompt else 1.0
        self._edit(token, scale, self._bias.get(token, 0.0) - penalty)

    def _edit(self, token: int, scale: float, offset: float) -> None:
        edits, slot = self.edits, self._slots.setdefault(token, len(self._slots))
        if slot < len(edits.tokens):
            edits.scales[slot], edits.offsets[slot] = scale, offset
        else:
            edits.tokens.append(token)
            edits.scales.append(scale)
            edits.offsets.append(offset)


def needs_logits_processor(request: Request) -> bool:
    params = request.params
    return params is not None and bool(
        request.grammar or params.min_tokens or params.logit_bias or _penalizes(params)
    )


def _penalizes(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
