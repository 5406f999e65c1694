"""Drafts that need no model: the text that a grammar forces, and n-grams of the context."""

from collections import OrderedDict
from functools import lru_cache
from typing import Protocol
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import Draft, DraftKind
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.pretrained.tokenizer import Tokenizer

_MAX_FORCED_BYTES = 256
_MAX_FORCED_TOKENS = 24
_MAX_REMEMBERED_CHOICES = 1 << 14
_MAX_CACHED_ENCODINGS = 1024
# A token is likelier if the model has chosen it for the same text before. The last token of a
# forced text is less likely, because the model often joins it with what follows.
_FORCED = DraftKind("forced", 0.8)
_FORCED_REMEMBERED = DraftKind("forced, remembered", 0.9)
_LAST_FORCED = DraftKind("last forced", 0.5)
_LAST_FORCED_REMEMBERED = DraftKind("last forced, remembered", 0.6)

_MAX_NGRAM_LENGTH = 16
_EVEN_CHANCE_LENGTH = 2.5  # After a match this long, the next token is right half of the time.
_NGRAM_KINDS = [  # by the length of the match
    DraftKind(f"match of {length}", length / (length + _EVEN_CHANCE_LENGTH))
    for length in range(_MAX_NGRAM_LENGTH + 1)
]


class Lookup(Protocol):
    """A source of drafts that runs no model, so that its tokens cost next to nothing."""

    def applies_to(self, sequence: Sequence) -> bool:
        """Return whether it can ever have a draft for this sequence."""

    def propose(self, sequence: Sequence) -> Draft:
        """Return a draft of the sequence's next tokens, which may be empty."""


class ForcedTextLookup:
    """Drafts the text that a grammar leaves no choice about, which SGLang calls jump-forward.

    The text is certain, but its tokens are not: a model often splits it differently from its
    tokenizer. The same schemas come again and again, so the way in which the model last split each
    text is remembered.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = lru_cache(_MAX_CACHED_ENCODINGS)(tokenizer.encode_fragment)
        self._token_bytes = tokenizer.token_bytes
        # The token that the model began a text with, by namespace and text, least recent first.
        self._choices: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()
        # Each sequence's latest forced text, as the position where it begins and its bytes.
        self._latest_texts = WeakKeyDictionary[Sequence, tuple[int, bytes]]()

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.logits_processor and sequence.logits_processor.has_grammar)

    def propose(self, sequence: Sequence) -> Draft:
        assert sequence.logits_processor
        length = len(sequence.tokens)
        text = self._learn_choices(sequence)
        if not text:
            text = sequence.logits_processor.forced_text(length, sequence.tokens[-1])
            text = text[:_MAX_FORCED_BYTES]
        self._latest_texts[sequence] = (length, text)
        return self._tokenize(sequence.namespace, text)

    def _tokenize(self, namespace: bytes, text: bytes) -> Draft:
        """Split a text as the model last did, or where that is unknown, as the tokenizer does."""
        draft = Draft()
        encoded: list[int] = []  # the tokenizer's tokens for what is left of the text
        while text and len(draft.tokens) < _MAX_FORCED_TOKENS:
            if not encoded:
                # Only whole characters can be encoded, and the text may begin or end within one.
                whole_characters, _, _ = text.decode(errors="replace").partition("\ufffd")
                encoded = self._encode(whole_characters)
            remembered = self._choices.get((namespace, text))
            if remembered is None and not encoded:
                break
            token = encoded[0] if remembered is None else remembered
            text = text[len(self._token_bytes(token)) :]
            encoded = encoded[1:] if encoded[:1] == [token] else []
            draft.tokens.append(token)
            if remembered is None:
                draft.kinds.append(_FORCED if text else _LAST_FORCED)
            else:
                draft.kinds.append(_FORCED_REMEMBERED if text else _LAST_FORCED_REMEMBERED)
        return draft

    def _learn_choices(self, sequence: Sequence) -> bytes:
        """Remember how the model split the latest forced text, and return the part yet to come."""
        position, text = self._latest_texts.get(sequence, (0, b""))
        while text and position < len(sequence.tokens):
            token = sequence.tokens[position]
            key = (sequence.namespace, text)
            self._choices[key] = token
            self._choices.move_to_end(key)
            position += 1
            text = text[len(self._token_bytes(token)) :]
        while len(self._choices) > _MAX_REMEMBERED_CHOICES:
            self._choices.popitem(last=False)
        return text


class NgramLookup:
    """Finds the longest earlier n-gram that equals a sequence's end, and drafts what followed."""

    def __init__(self, num_draft_tokens: int) -> None:
        self._num_draft_tokens = num_draft_tokens
        # Each sequence as a string with a character for each token, since `rfind` is fast.
        self._texts = WeakKeyDictionary[Sequence, str]()

    def applies_to(self, sequence: Sequence) -> bool:
        return True

    def propose(self, sequence: Sequence) -> Draft:
        text = self._texts.get(sequence, "")
        text += "".join(map(chr, sequence.tokens[len(text) :]))
        self._texts[sequence] = text
        match_length, match_end = _longest_earlier_match(text)
        if not match_length:
            return Draft()
        num_tokens = self._num_draft_tokens
        # A continuation that reaches the sequence's end is a repeating pattern, so it is repeated.
        continuation = sequence.tokens[match_end : match_end + num_tokens]
        tokens = (continuation * num_tokens)[:num_tokens]
        # Each token that is accepted makes the match one longer.
        lengths = range(match_length, match_length + num_tokens)
        kinds = [_NGRAM_KINDS[min(_MAX_NGRAM_LENGTH, length)] for length in lengths]
        return Draft(kinds, tokens)


def _longest_earlier_match(text: str) -> tuple[int, int]:
    """Find the longest suffix of `text` that also occurs earlier in it.

    Return its length, which is at most `_MAX_NGRAM_LENGTH`, and the end of its latest earlier
    occurrence.
    """
    length = 0
    end = len(text) - 1
    # A longer match ends no later than a shorter one, so this reads the text about once.
    while length < _MAX_NGRAM_LENGTH:
        start = text.rfind(text[-length - 1 :], 0, end)
        if start < 0:
            break
        length += 1
        end = start + length
    return length, end
