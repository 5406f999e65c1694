"""Tokenizes a rendered chat so that only its marked control tokens are real.

It uses a copy of the tokenizer in which the control tokens have secret names. The marked ones are
given those names, and then any other spelling of them is ordinary text, even after normalizing.
"""

import io
import secrets
import sys
from typing import Any

import tokenizers

from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.chat.control_tokens import ControlTokens
from splitserve.gateway.preprocess.tokenizing.encoder import Encoder, PieceCache
from splitserve.pretrained.tokenizer import Tokenizer

_BATCH_TOKENS = 1 << 14
_MEMORY_PER_CHARACTER = 8  # for the renamed text and its buffer


class EscapingEncoder:
    """An `Encoder` for text that has the marks of `control_tokens`."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: ControlTokens) -> None:
        self._control_tokens = control_tokens
        secret = secrets.token_hex(8)
        self._aliases = {
            token: f"\x01{secret}{index}\x01" for index, token in enumerate(control_tokens.tokens)
        }
        original = tokenizer.backend
        renamed = _renamed(original, self._aliases)
        self._encoder = Encoder(renamed)

        # What each of the copy's ids stands for, where that is not the same id of the original.
        self._replacements: dict[int, list[int]] = {}
        unknown_token = tokenizer.pretrained.unk_token
        for token_id, token in original.get_added_tokens_decoder().items():
            name = self._aliases.get(token.content, token.content)
            self._replacements[renamed.token_to_id(name)] = [token_id]
            # A control token that is in the model's own vocabulary could come from merging text.
            is_in_model = original.model.token_to_id(token.content) is not None
            if name != token.content and is_in_model and token.content != unknown_token:
                pieces = map(tokenizer.encode_fragment, token.content)
                self._replacements[token_id] = [part for piece in pieces for part in piece]

    def encode(
        self, text: str, *, max_tokens: int = sys.maxsize, cached: PieceCache | None = None
    ) -> list[int] | None:
        """Return a marked text's ids, as `Encoder.encode` does."""
        split = self._control_tokens.split
        length = sum(len(plain) + len(self._aliases.get(token, "")) for plain, token in split(text))
        with holding(_MEMORY_PER_CHARACTER * length, "its escaped text"):
            renamed = io.StringIO(newline="")
            for plain, token in split(text):
                renamed.write(plain + self._aliases.get(token, ""))
            ids = self._encoder.encode(renamed.getvalue(), max_tokens=max_tokens, cached=cached)
        if ids:
            self._restore(ids)
        return ids

    def _restore(self, ids: list[int]) -> None:
        """Turn the copy's ids into the original's."""
        for start in reversed(range(0, len(ids), _BATCH_TOKENS)):
            checkpoint()
            batch = ids[start : start + _BATCH_TOKENS]
            ids[start : start + len(batch)] = [
                part for token in batch for part in self._replacements.get(token, (token,))
            ]


def _renamed(original: Any, aliases: dict[str, str]) -> Any:
    """Return a tokenizer that shares the original's model, with some added tokens renamed."""
    renamed = tokenizers.Tokenizer(original.model)
    renamed.normalizer = original.normalizer
    renamed.pre_tokenizer = original.pre_tokenizer
    added_tokens = []
    for token in original.get_added_tokens_decoder().values():
        if alias := aliases.get(token.content):
            # It must match wherever it stands, or else its name would show up as text.
            token = tokenizers.AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        added_tokens.append(token)
    renamed.add_tokens(added_tokens)
    return renamed
