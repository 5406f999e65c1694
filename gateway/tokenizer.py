"""Text and messages to tokens, and tokens to bytes."""

import json
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from splitserve.errors import InvalidRequestError, StartupError, first_line

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # transformers raises errors of many kinds.
            raise StartupError(
                f"cannot load the tokenizer in {folder}: {first_line(error)}"
            ) from error
        decoders = json.dumps(json.loads(backend.to_str())["decoder"])
        self._byte_level, self._byte_fallback = "ByteLevel" in decoders, "ByteFallback" in decoders
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._anchor: list[int] = self._tokenizer.encode("a", add_special_tokens=False)
        self.end_token: int | None = self._tokenizer.eos_token_id
        self.longest_token: int = max(map(len, backend.get_vocab()))  # in characters, at most
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError("the prompt has half of a surrogate pair") from error
        encode = self._tokenizer.encode
        return list(encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template: send a prompt", "messages")
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            message = f"the model's chat template refuses these messages: {error}"
            raise InvalidRequestError(message, "messages") from error
        return self.encode(text, add_special_tokens=False)  # The template writes them itself.

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Special tokens and padding ids add nothing."""
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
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

    end_token, longest_token = None, sys.maxsize

    def encode(self, text: str) -> list[int]:
        raise InvalidRequestError("this model has no tokenizer: send token ids", "prompt")

    def encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        return self.encode("")

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    characters = [*visible, *range(256, 256 + len(others))]
    return {
        chr(code): bytes([byte]) for code, byte in zip(characters, visible + others, strict=True)
    }


_BYTE_OF = _byte_level_alphabet()
