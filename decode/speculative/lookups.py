"""Drafters that need no model: what a grammar forces, and what the context has said before."""

from collections import OrderedDict
from functools import lru_cache
from typing import Protocol
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import Draft, DraftKind
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.pretrained.tokenizer import Tokenizer


class Lookup(Protocol):
    def applies_to(self, sequence: Sequence) -> bool: ...

    def guess(self, sequence: Sequence) -> Draft: ...


_MAX_FORCED_BYTES, _MAX_FORCED_TOKENS, _REMEMBERED = 256, 24, 1 << 14
# By whether the model's choice is remembered. The last is often joined with what follows it.
_WITHIN = DraftKind("forced", 0.8), DraftKind("forced before", 0.9)
_AT_END = DraftKind("last forced", 0.5), DraftKind("last forced before", 0.6)


class Forced:
    """The text is certain, but its tokens are not: a model often cuts it unlike its tokenizer.

    Schemas come again and again, so the model's latest choice for each text is remembered.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = lru_cache(1024)(tokenizer.encode_fragment)
        self._bytes = tokenizer.token_bytes
        self._chosen: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()  # by namespace and text
        self._latest = WeakKeyDictionary[Sequence, tuple[int, bytes]]()

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.logits_processor and sequence.logits_processor.has_grammar)

    def guess(self, sequence: Sequence) -> Draft:
        assert sequence.logits_processor
        length, last = len(sequence.tokens), sequence.tokens[-1]
        rest = (
            self._follow(sequence)
            or sequence.logits_processor.forced(length, last)[:_MAX_FORCED_BYTES]
        )
        self._latest[sequence], guess = (length, rest), Draft([])
        fresh: list[int] = []  # the tokenizer's tokens for the rest
        while rest and len(guess.tokens) < _MAX_FORCED_TOKENS:
            fresh = fresh or self._encode(rest.decode(errors="replace").partition("\ufffd")[0])
            token = self._chosen.get((sequence.namespace, rest), fresh[0] if fresh else None)
            if token is None:
                break
            known = (sequence.namespace, rest) in self._chosen
            rest, fresh = rest[len(self._bytes(token)) :], fresh[1:] if fresh[:1] == [token] else []
            guess.tokens.append(token)
            guess.clues.append((_WITHIN if rest else _AT_END)[known])
        return guess

    def _follow(self, sequence: Sequence) -> bytes:
        """Remember how the model cut the latest forced text, and return what is left of it."""
        position, rest = self._latest.get(sequence, (0, b""))
        while rest and position < len(sequence.tokens):
            token, key = sequence.tokens[position], (sequence.namespace, rest)
            self._chosen[key] = token
            self._chosen.move_to_end(key)
            position, rest = position + 1, rest[len(self._bytes(token)) :]
        while len(self._chosen) > _REMEMBERED:
            self._chosen.popitem(last=False)
        return rest


_LONGEST_MATCH = 16
# By the length of the match.
_MATCHES = [DraftKind(f"match of {n}", n / (n + 2.5)) for n in range(_LONGEST_MATCH + 1)]


class Ngram:
    """Finds the longest earlier run that equals the sequence's end, and says what followed it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._texts = WeakKeyDictionary[Sequence, str]()  # a character for each token

    def applies_to(self, sequence: Sequence) -> bool:
        return True

    def guess(self, sequence: Sequence) -> Draft:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        length, end = 0, len(text) - 1
        # A longer match ends no later than a shorter one, so this reads the text about once.
        while length < _LONGEST_MATCH and (found := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length, end = length + 1, found + length + 1
        if not length:
            return Draft([])
        tokens = (sequence.tokens[end : end + self._most] * self._most)[: self._most]
        return Draft([_MATCHES[min(_LONGEST_MATCH, length + n)] for n in range(self._most)], tokens)
