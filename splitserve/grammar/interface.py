"""What the engine asks of a grammar library.

A library sees one id beyond the model's vocabulary, as its only end token. Whether that id is
allowed says whether the text may end, and the engine decides which real tokens end it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitserve.request import Grammar


class Matcher(Protocol):
    """One sequence's place in a grammar."""

    def accept(self, token: int) -> None:
        """Raises, and stays where it was, if the token is not allowed."""

    def undo(self, tokens: int) -> None: ...

    def forced(self) -> bytes:
        """What every text that it allows goes on with, or the start of that."""

    def write_mask(self, words: NDArray[np.int32]) -> bool:
        """Set the bit of each token that may come next, and return whether the text may end."""


@dataclass(frozen=True)
class Compiled:
    new_matcher: Callable[[], Matcher]
    size_bytes: int


class Backend(Protocol):
    def compile(self, grammar: Grammar) -> str:
        """May hang or crash. Raises InvalidRequestError for what it would not enforce."""

    def load(self, compiled: str) -> Compiled: ...


def mask_words(vocabulary: int) -> int:
    return vocabulary // 32 + 1


def take_bit(words: NDArray[np.int32], token: int) -> bool:
    """Clear a token's bit, and return whether it was set."""
    bits, bit = words.view(np.uint8).data, 1 << (token & 7)
    was_set = bool(bits[token >> 3] & bit)
    bits[token >> 3] &= ~bit
    return was_set
