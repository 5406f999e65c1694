"""Drafters that need no model: what a grammar forces, and what the context has said before."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol
from weakref import WeakKeyDictionary

from splitserve.engine.drafting.economy import Clue, Guess
from splitserve.engine.sequence import Sequence


class Lookup(Protocol):
    def applies_to(self, sequence: Sequence) -> bool: ...

    def guess(self, sequence: Sequence) -> Guess: ...


_FORCED, _LAST_FORCED = Clue("forced", 0.85), Clue("last forced", 0.6)
_MOST_FORCED_BYTES, _MOST_FORCED_TOKENS = 256, 24


class Forced:
    """The text is certain, but the model may cut it into other tokens than the tokenizer does."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = lru_cache(1024)(encode)

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.steerer and sequence.steerer.has_grammar)

    def guess(self, sequence: Sequence) -> Guess:
        assert sequence.steerer
        data = sequence.steerer.forced(len(sequence.tokens), sequence.tokens[-1])
        text = data[:_MOST_FORCED_BYTES].decode(errors="replace").partition("\ufffd")[0]
        if not (tokens := self._encode(text)[:_MOST_FORCED_TOKENS] if text else []):
            return Guess([])
        # The last is often joined with what follows it.
        return Guess([_FORCED] * (len(tokens) - 1) + [_LAST_FORCED], tokens)


_LONGEST_MATCH = 16
# By the length of the match.
_MATCHES = [Clue(f"match of {n}", n / (n + 2.5)) for n in range(_LONGEST_MATCH + 1)]


class Ngram:
    """Finds the longest earlier run that equals the sequence's end, and says what followed it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._texts = WeakKeyDictionary[Sequence, str]()  # a character for each token

    def applies_to(self, sequence: Sequence) -> bool:
        return True

    def guess(self, sequence: Sequence) -> Guess:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        length, end = 0, len(text) - 1
        # A longer match ends no later than a shorter one, so this reads the text about once.
        while length < _LONGEST_MATCH and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length, end = length + 1, found + length + 1
        if not length:
            return Guess([])
        tokens = (sequence.tokens[end : end + self._most] * self._most)[: self._most]
        return Guess([_MATCHES[min(_LONGEST_MATCH, length + n)] for n in range(self._most)], tokens)
