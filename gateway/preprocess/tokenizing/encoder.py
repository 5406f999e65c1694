"""Tokenizes long text in small pieces, with the ids that tokenizing it whole would give.

Each piece overlaps the next. Two are joined only if they agree on the tokens and the words in the
middle of their overlap, the *seam*. For BPE that is enough even inside a word, because a list of
tokens is a word's encoding if each pair of neighbours is the encoding of its own text. Other models
are joined only where a word begins. Where no seam holds, the piece grows until one does.
"""

import functools
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from splitserve.errors import InvalidRequestError
from splitserve.gateway.budget import charge, checkpoint, holding
from splitserve.gateway.preprocess.tokenizing.runs import Run, Runs
from splitserve.pretrained.tokenizer import SENTINEL

BYTES_PER_TOKEN = 8  # in a list or a tuple, since all of them share the `int` objects
MEMORY_PER_TOKENIZED_BYTE = 450  # The library takes this much if each byte is a word.

_PIECE_CHARACTERS = 8192
_MAX_UNCUT_PIECES = 8
_MIN_MARGIN_CHARACTERS = 48
_MEMORY_PER_SEAM_TOKEN = 140


class _Token(NamedTuple):
    id: int
    start: int  # in the whole text
    begins_word: bool


class _Seam(NamedTuple):
    """The tokens of a piece that begin in a seam, or none if it cannot be joined there."""

    tokens: list[_Token]
    first: int  # the index of the first of them in the piece


@dataclass(frozen=True, kw_only=True)
class _Piece:
    """The tokens of a stretch of the text. Outside its two seams they may be wrong."""

    start: int
    end: int
    ids: Sequence[int]
    head: _Seam
    tail: _Seam
    previous_end: int  # of the piece before it, or 0
    next_start: int  # where the piece after it is to begin


# A piece's start, its end, the end of the piece before it, and its text.
_PieceKey: TypeAlias = tuple[int, int, int, str]


class PieceCache:
    """The latest piece at each place in the texts of one request, which is charged for them."""

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[_PieceKey, _Piece]] = {}
        self._charged_bytes: dict[int, int] = {}

    def get(self, key: _PieceKey, make: Callable[[int, int, int, str], _Piece]) -> _Piece:
        """Return the piece for a key, and make it if it is not the latest at its place."""
        _, _, previous_end, text = key
        place = previous_end // _PIECE_CHARACTERS
        if place not in self._pieces or self._pieces[place][0] != key:
            piece = make(*key)
            num_bytes = sum(map(sys.getsizeof, [text, piece.ids])) + _MEMORY_PER_SEAM_TOKEN * (
                len(piece.head.tokens) + len(piece.tail.tokens)
            )
            more_bytes = max(0, num_bytes - self._charged_bytes.get(place, 0))
            charge(more_bytes, "the text that its prompts share")
            self._charged_bytes[place] = self._charged_bytes.get(place, 0) + more_bytes
            self._pieces[place] = key, piece
        return self._pieces[place][1]


class _Encoding:
    """What the library made of a piece, with positions that refer to the whole text."""

    def __init__(self, encoding: Any, offset: int, end: int) -> None:
        self.ids: list[int] = encoding.ids
        self._encoding = encoding
        self._offset = offset
        self._end = end

    def index_at(self, position: int) -> int:
        """Return the index of the first token that begins at a position or after it."""
        return bisect_left(range(len(self.ids)), position, key=self.start_of)

    def start_of(self, index: int) -> int:
        """Return where a token begins. The index after the last token gives the piece's end."""
        if index == len(self.ids):
            return self._end
        return int(self._offset + self._encoding.token_to_chars(index)[0])

    def tokens(self, first: int, last: int) -> list[_Token]:
        """Return the tokens from index `first` up to `last`."""
        word_of = self._encoding.token_to_word
        return [
            _Token(self.ids[i], self.start_of(i), i == 0 or word_of(i) != word_of(i - 1))
            for i in range(first, last)
        ]

    def word_around(self, index: int) -> range:
        """Return the indices of the tokens of the word that a token is in."""
        return range(*self._encoding.word_to_tokens(self._encoding.token_to_word(index)))

    def ends_early(self, word: range) -> bool:
        """Return whether the tokens of a word stop short of the next word."""
        end = self._offset + self._encoding.token_to_chars(word[-1])[1]
        return bool(end < self.start_of(word.stop))


class Encoder:
    """Tokenizes with a `tokenizers.Tokenizer` that has no post-processor, within the budget."""

    def __init__(self, backend: Any, piece_characters: int = _PIECE_CHARACTERS) -> None:
        self._backend = backend
        vocabulary = backend.get_vocab()
        self._shared_ids = shared_ids(max(vocabulary.values()) + 1)
        model = backend.model
        self._is_bpe = isinstance(model, BPE)
        self._may_drop_bytes = self._is_bpe and not (
            model.unk_token or vocabulary.keys() >= set(ByteLevel.alphabet())
        )
        # Two pieces overlap by a seam and a margin on each side of it, all of this length. So some
        # token begins in the seam, and a token that a piece's end cuts in two lies outside it.
        self._margin = max(_MIN_MARGIN_CHARACTERS, max(map(len, vocabulary)) + 1)
        self._overlap = 3 * self._margin
        self._max_uncut_bytes = _MAX_UNCUT_PIECES * piece_characters
        self._piece_length = max(piece_characters, 2 * self._overlap)

    def encode(
        self, text: str, *, max_tokens: int = sys.maxsize, cached: PieceCache | None = None
    ) -> list[int] | None:
        """Return a text's ids, or None if it was given up for having more than `max_tokens`.

        The caller is to charge for the list. Texts that are given the same `cached`, one after the
        other, have their common start tokenized only once.
        """
        # One call is quicker, since it needs no positions. So a text of a few pieces is not cut.
        max_bytes = self._piece_length if cached else self._max_uncut_bytes
        if len(text) <= max_bytes and len(text.encode(errors="replace")) <= max_bytes:
            with self._library_memory(text):
                # Unlike the library's `encode`, its batch calls release the GIL.
                return self._shared(self._backend.encode_batch_fast([text])[0].ids)
        ids: list[int] = []
        with ExitStack() as held:
            for piece in self._pieces(text, cached):
                if piece.start == 0:
                    ids.clear()
                held.enter_context(holding(BYTES_PER_TOKEN * len(piece.ids), "its tokens"))
                ids += self._shared(piece.ids[piece.head.first : piece.tail.first])
                if len(ids) > max_tokens and piece.end < len(text):
                    return None
        return ids

    def _shared(self, ids: Sequence[int]) -> list[int]:
        return list(map(self._shared_ids.__getitem__, ids))

    def _pieces(self, text: str, cached: PieceCache | None) -> Iterator[_Piece]:
        """Yield pieces that join up to the text. One that starts at 0 replaces all before it."""
        runs = Runs(text)
        can_cut = cache(partial(self._can_cut_run, text, runs))

        def piece_at(start: int, end: int, previous_end: int) -> _Piece:
            checkpoint()
            end = min(end, len(text))
            key = start, end, previous_end, self._piece_text(text, runs, start, end)
            return cached.get(key, self._make_piece) if cached else self._make_piece(*key)

        piece = piece_at(0, self._piece_length, 0)
        while piece.end < len(text):
            if piece.tail.tokens and all(map(can_cut, self._runs_through_seam(runs, piece))):
                following = piece_at(piece.next_start, piece.end + self._piece_length, piece.end)
                if following.head.tokens == piece.tail.tokens:
                    yield piece
                    piece = following
                    continue
            grown = piece_at(piece.start, 2 * piece.end - piece.start, piece.previous_end)
            # If the new text changes even the seam that is already joined, nothing is certain.
            piece = grown if grown.head == piece.head else piece_at(0, len(text), 0)
        yield replace(piece, tail=_Seam([], len(piece.ids)))

    def _piece_text(self, text: str, runs: Runs, start: int, end: int) -> str:
        # A tokenizer may put a space before its input. The sentinel keeps that off the piece.
        return (SENTINEL if start else "") + text[start:end] + runs.lookahead(end, self._margin)

    def _make_piece(self, start: int, end: int, previous_end: int, piece_text: str) -> _Piece:
        with self._encoded(piece_text, start) as encoding:
            return _Piece(
                start=start,
                end=end,
                ids=array("I", encoding.ids),
                head=self._seam(encoding, previous_end) if previous_end else _Seam([], 0),
                tail=self._seam(encoding, end),
                previous_end=previous_end,
                next_start=self._next_start(encoding, end),
            )

    def _seam(self, encoding: _Encoding, piece_end: int) -> _Seam:
        """Return an encoding's tokens in the seam of the piece that ends at `piece_end`."""
        seam_end = piece_end - self._margin
        first = encoding.index_at(seam_end - self._margin)
        tokens = encoding.tokens(first, encoding.index_at(seam_end))
        if tokens and not any(token.begins_word for token in tokens):
            # After a byte that the vocabulary lacks, the library's positions in a word are wrong.
            is_shifted = self._may_drop_bytes and encoding.ends_early(encoding.word_around(first))
            if is_shifted or not self._is_bpe:
                return _Seam([], first)
        return _Seam(tokens, first)

    def _next_start(self, encoding: _Encoding, piece_end: int) -> int:
        """Return the start of a word shortly before a piece's seam, or else that of a token."""
        latest = piece_end - self._overlap
        index = encoding.index_at(latest + 1) - 1
        if index < 0:
            return latest
        word_start = encoding.start_of(encoding.word_around(index).start)
        return max(
            1, word_start if word_start > latest - self._margin else encoding.start_of(index)
        )

    def _runs_through_seam(self, runs: Runs, piece: _Piece) -> list[Run]:
        """Return the runs in a piece's seam of which it, or the next piece, sees only one end."""
        middle = piece.end - self._overlap // 2
        reach = self._margin // 6
        return [
            run
            for run in runs.covering(middle - reach, middle + reach)
            if run.start <= piece.next_start + reach or run.end >= piece.end - reach
        ]

    def _can_cut_run(self, text: str, runs: Runs, run: Run) -> bool:
        """Return whether a short stand-in for a run is tokenized the same in pieces as whole."""
        before = text[max(0, run.start - self._margin) : run.start]
        head, middle, tail = runs.sample(run, 2 * self._overlap)
        after = text[run.end : run.end + self._margin]
        sample = before + head + middle + tail + after
        with self._encoded(sample, 0) as whole:
            expected = whole.tokens(0, len(whole.ids))
        # Two ends that are neighbours show up a regex that counts from the right.
        ends = len(before + head) - 1, len(before + head), len(sample) - len(after) - 1
        return all(self._tokens_in_two_pieces(sample, end) == expected for end in ends)

    def _tokens_in_two_pieces(self, text: str, end: int) -> list[_Token]:
        runs = Runs(text)
        with self._encoded(self._piece_text(text, runs, 0, end), 0) as left:
            tokens = left.tokens(0, self._seam(left, end).first)
            start = self._next_start(left, end)
        with self._encoded(self._piece_text(text, runs, start, len(text)), start) as right:
            return tokens + right.tokens(self._seam(right, end).first, len(right.ids))

    @contextmanager
    def _encoded(self, piece_text: str, start: int) -> Iterator[_Encoding]:
        offset = start - len(SENTINEL) if start else 0
        with self._library_memory(piece_text):
            (encoding,) = self._backend.encode_batch([piece_text])
            yield _Encoding(encoding, offset, offset + len(piece_text))

    @contextmanager
    def _library_memory(self, text: str) -> Iterator[None]:
        """Hold the memory that the library needs to tokenize a text in one call."""
        normalizer = self._backend.normalizer if len(text) > 2 * self._piece_length else None
        num_bytes = 0
        for start in range(0, len(text), self._piece_length):
            checkpoint()
            part = text[start : start + self._piece_length]
            try:
                size = len(part.encode())
            except UnicodeEncodeError as error:
                raise InvalidRequestError("the prompt has half of a surrogate pair") from error
            if normalizer:  # It may make the text several times longer.
                size = max(size, len(normalizer.normalize_str(part).encode()))
            num_bytes += size
        what = f"{len(text)} characters that must be tokenized in one piece"
        with holding(MEMORY_PER_TOKENIZED_BYTE * num_bytes, what):
            yield


@functools.cache
def shared_ids(vocab_size: int) -> list[int]:
    """Return one `int` object for each token id, for all lists of tokens to refer to."""
    return list(range(vocab_size))
