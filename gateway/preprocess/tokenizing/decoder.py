"""Turns a long list of token ids into text in small pieces, with the text of the whole."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

from splitserve.gateway.budget import charge, checkpoint, holding
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer

_PIECE_TOKENS = 4096
# What the library takes to decode a token, and each byte of it.
_MEMORY_PER_TOKEN = 160
_MEMORY_PER_BYTE = 8


def decode(
    tokenizer: Tokenizer | IdsOnly,
    token_ids: Sequence[int],
    *,
    skip_special_tokens: bool,
    piece_tokens: int = _PIECE_TOKENS,
) -> str:
    """Return the text of some tokens, and charge the request for it."""

    def text_of(ids: Sequence[int]) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)

    @cache
    def stands_alone(token: int) -> bool:
        """Return whether a token is whole characters, so that nothing joins up across it."""
        text = text_of([token])
        return bool(text) and "\ufffd" not in text and not tokenizer.is_byte_fallback(token)

    texts = []
    start = 0
    with ExitStack() as held:
        while start < len(token_ids):
            last = start + piece_tokens
            while last < len(token_ids) and not stands_alone(token_ids[last]):
                checkpoint()
                last += 1
            ids = token_ids[start : last + 1]
            with holding(_library_bytes(tokenizer, ids), f"the text of {len(ids)} tokens"):
                text = text_of(ids)
            # A decoder treats its first token specially. So a piece begins with the last token of
            # the one before it, and that token's text is dropped.
            texts.append(text[len(text_of(ids[:1])) :] if start else text)
            held.enter_context(holding(sys.getsizeof(text), "the text of its tokens"))
            start = last
        bytes_per_character = 1 if all(map(str.isascii, texts)) else 4
        charge(bytes_per_character * sum(map(len, texts)), "the text of its tokens")
        return "".join(texts)


def _library_bytes(tokenizer: Tokenizer | IdsOnly, token_ids: Sequence[int]) -> int:
    num_bytes = 0
    for start in range(0, len(token_ids), _PIECE_TOKENS):
        checkpoint()
        spellings = map(tokenizer.spelling, token_ids[start : start + _PIECE_TOKENS])
        num_bytes += sum(map(len, spellings))
    return _MEMORY_PER_TOKEN * len(token_ids) + _MEMORY_PER_BYTE * num_bytes
