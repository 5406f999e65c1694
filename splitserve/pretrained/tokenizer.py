"""Text to tokens, and tokens to bytes."""

import json
import re
import sys
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from splitserve.errors import InvalidRequestError, StartupError, first_line

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Parsers and grammars must see these, so they are text even where they are special tokens.
_MARKERS = {
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]",
    "[CALL_ID]", "[ARGS]",
}  # fmt: skip


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            backend = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers raises errors of many kinds.
            raise StartupError(
                f"cannot load the tokenizer in {folder}: {first_line(error)}"
            ) from error
        backend.no_truncation()
        backend.no_padding()
        decoders = json.dumps(json.loads(backend.to_str())["decoder"])
        self._byte_level, self._byte_fallback = "ByteLevel" in decoders, "ByteFallback" in decoders
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        vocabulary = backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.end_token: int | None = self.pretrained.eos_token_id
        self.longest_token: int = max(map(len, vocabulary))  # in characters, at most
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Other threads run meanwhile: unlike `encode`, the batch call releases the GIL."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError("the prompt has half of a surrogate pair") from error
        (encoded,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoded.ids
        start = self.pretrained.bos_token
        written_too = add_special_tokens and start and text.startswith(start)
        return tokens[1:] if written_too and tokens[:2] == [tokens[0]] * 2 else tokens

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens whose bytes are exactly the text, as in the middle of a reply."""
        # A tokenizer may put a space before its input, so lead with a character that joins none.
        tokens: list[int] = self._backend.encode(f"\x02{text}", add_special_tokens=False).ids
        data = text.encode()
        for start in range(min(4, len(tokens) + 1)):
            if b"".join(map(self.token_bytes, tokens[start:])) == data:
                return tokens[start:]
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        return str(self._backend.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0])

    def spelling(self, token: int) -> bytes:
        """Like `token_bytes`, but a special token has its name."""
        added = self._added.get(token)
        return str(added.content).encode() if added else self.token_bytes(token)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        every = ((self.token_bytes(token), token) for token in range(self.size))
        return {data[0]: token for data, token in every if len(data) == 1}

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Special tokens and padding ids add nothing."""
        if added := self._added.get(token):
            hidden = added.special and added.content not in _MARKERS
            return b"" if hidden else str(added.content).encode()
        piece = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level:
            return b"".join(_BYTE_OF.get(char) or char.encode() for char in piece)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoded alone, a token would lose its leading space.
        before = self._backend.decode(self._anchor)
        return str(self._backend.decode([*self._anchor, token])).removeprefix(before).encode()


class IdsOnly:
    """Stands in for the tokenizer of a model that is only a config. Its text is the token ids."""

    pretrained, end_token, longest_token = None, None, sys.maxsize

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        raise InvalidRequestError("this model has no tokenizer: send token ids", "prompt")

    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode()

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token

    spelling = token_bytes


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    characters = [*visible, *range(256, 256 + len(others))]
    return {
        chr(code): bytes([byte]) for code, byte in zip(characters, visible + others, strict=True)
    }


_BYTE_OF = _byte_level_alphabet()
