"""What the engine needs from a grammar library.

A library is told that its only end token is an extra id, just beyond the model's vocabulary. When a
mask allows that id, the text may end there. The engine decides which real tokens end it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitserve.request import Grammar


class Matcher(Protocol):
    """One sequence's position in a grammar."""

    def accept(self, token: int) -> None:
        """Advance by a token. If the grammar does not allow it, raise and stay in place."""

    def undo(self, num_tokens: int, /) -> None:
        """Take back the last accepted tokens."""

    def forced(self) -> bytes:
        """Return the text that must come next, or a prefix of it, without advancing."""

    def write_mask(self, words: NDArray[np.int32]) -> bool:
        """Set the bit of each token that may come next, and return whether the text may end."""


@dataclass(frozen=True)
class Compiled:
    """A compiled grammar, which any number of sequences can share."""

    new_matcher: Callable[[], Matcher]
    size_bytes: int  # the memory that it takes in the cache


class Backend(Protocol):
    """A grammar library, set up for one tokenizer."""

    def compile(self, grammar: Grammar) -> str:
        """Compile a grammar to a string, or raise InvalidRequestError if it cannot be enforced.

        This may hang or crash, so it runs in the sandbox.
        """

    def load(self, serialized: str) -> Compiled:
        """Turn the result of `compile` into a grammar that this process can use."""


def num_mask_words(vocab_size: int) -> int:
    """Return the number of 32-bit words in a mask, which has one more bit for the end token."""
    return vocab_size // 32 + 1


def take_bit(words: NDArray[np.int32], token: int) -> bool:
    """Clear a token's bit in a mask, and return whether it was set."""
    mask_bytes = words.view(np.uint8).data
    index = token >> 3
    bit = 1 << (token & 7)
    was_set = bool(mask_bytes[index] & bit)
    mask_bytes[index] &= ~bit
    return was_set
