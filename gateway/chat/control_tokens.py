"""Tells the control tokens that a chat template writes from the same text in a client's messages.

For --escape-special-tokens, a mark is put beside each control token in the template's own text.
After rendering, only a token with a mark is real. The client's text is not touched, so it does not
matter how a template trims, splits or joins it. The marks are halves of surrogate pairs, which no
request can hold.
"""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from splitserve.gateway.budget import checkpoint

# A mark lies on a token's inner side, so that a template can still tell what a text begins with
# and what it ends with.
_AFTER_TOKEN = "\ud800"
_BEFORE_CLOSING_TOKEN = "\ud801"
_AFTER_ROLE_TOKEN = "\ud802"  # It counts only for a token that a template builds around a role.
_MARKS = _AFTER_TOKEN + _BEFORE_CLOSING_TOKEN + _AFTER_ROLE_TOKEN
_MARK = re.compile(f"[{_MARKS}]")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_AFTER_LAST_LETTER = re.compile(r"[\W_]+$")


def control_tokens_of(hf_tokenizer: Any) -> list[str]:
    """Return a tokenizer's special tokens, and its other added tokens that are in brackets."""
    added_tokens = hf_tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    return [t.content for t in added_tokens if t.special or _BRACKETED.fullmatch(t.content)]


def unmarked(text: str) -> str:
    """Return a text without its marks."""
    for mark in _MARKS:
        text = text.replace(mark, "")
    return text


def unmarked_length(text: str) -> int:
    """Return the length of a text without its marks."""
    return len(text) - sum(map(text.count, _MARKS))


class ControlTokens:
    """Marks some tokens in a text, and finds the marked ones. With no tokens, it marks nothing.

    `role_tokens` are those of them that the template builds, as in `'<|' + role + '|>'`.
    """

    def __init__(self, tokens: Iterable[str] = (), role_tokens: Iterable[str] = ()) -> None:
        self.tokens = frozenset(tokens)
        self._role_tokens = frozenset(role_tokens)
        self._role_endings = {
            ending for token in self._role_tokens for ending in _AFTER_LAST_LETTER.findall(token)
        }
        self._lengths = sorted(set(map(len, self.tokens)), reverse=True)
        self._start = re.compile("|".join({re.escape(token[:2]) for token in self.tokens}))

    def mark(self, text: str) -> str:
        """Mark every control token in a text as real."""
        marked = io.StringIO(newline="")
        position = 0
        for start, token in self.find_all(text):
            marked.write(text[position:start])
            is_closing = token.startswith("</")
            marked.write(_BEFORE_CLOSING_TOKEN + token if is_closing else token + _AFTER_TOKEN)
            position = start + len(token)
        return marked.getvalue() + text[position:]

    def mark_literal(self, text: str) -> str:
        """Mark a string from a template's source, which may begin with a role token's end."""
        for ending in self._role_endings:
            if text.startswith(ending):
                return text[: len(ending)] + _AFTER_ROLE_TOKEN + self.mark(text[len(ending) :])
        return self.mark(text)

    def find_all(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each control token that a text spells, marked or not, after its position."""
        position = 0
        while self.tokens and (match := self._start.search(text, position)):
            checkpoint()
            token = self._token_from(text, match.start())
            if token:
                yield match.start(), token
            position = match.start() + max(1, len(token))

    def split(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield a marked text as pairs of plain text and the real token after it, or else ""."""
        position = 0
        for match in _MARK.finditer(text):
            checkpoint()
            before = text[position : match.start()]
            position = match.end()
            if match[0] == _BEFORE_CLOSING_TOKEN:
                token = self._token_from(text, position)
                position += len(token)
                yield before, token
            else:
                allowed = self._role_tokens if match[0] == _AFTER_ROLE_TOKEN else self.tokens
                endings = (before[-length:] for length in self._lengths)
                token = next(filter(allowed.__contains__, endings), "")
                yield before.removesuffix(token), token
        yield text[position:], ""

    def _token_from(self, text: str, start: int) -> str:
        """Return the longest control token that begins at a position, or else ""."""
        candidates = (text[start : start + length] for length in self._lengths)
        return next(filter(self.tokens.__contains__, candidates), "")
