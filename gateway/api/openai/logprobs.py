"""Writes logprobs in OpenAI's two shapes: that of chat completions and that of completions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from splitserve.gateway.api.http.body import Json
from splitserve.reply import Candidate, Echo, ScoredToken

Spelling: TypeAlias = Callable[[int], bytes]  # gives a token's bytes, even a special token's

_MIN_LOGPROB = -9999.0  # JSON has no infinity.
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def for_chat(tokens: Sequence[ScoredToken], spelling: Spelling) -> Json:
    """Return the `logprobs` of a chat completion's choice."""

    def entry(token: ScoredToken | Candidate) -> Json:
        text = _token_text(spelling(token.token_id))
        return {"token": text, "logprob": _finite(token.logprob), "bytes": list(token.data)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def for_text(tokens: Sequence[ScoredToken], offsets: list[int], spelling: Spelling) -> Json:
    """Return the `logprobs` of a choice of `/v1/completions`.

    `offsets` has the position in the choice's text at which each token begins, in characters.
    """
    return {
        "tokens": [_token_text(spelling(token.token_id)) for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [_top_logprobs(token, spelling) for token in tokens],
        "text_offset": offsets,
    }


def _top_logprobs(token: ScoredToken, spelling: Spelling) -> Json | None:
    """Map the text of this token, and of the likeliest ones at its position, to their logprobs."""
    if token.logprob is None:
        return None
    logprobs: Json = {}
    candidates: list[Candidate | ScoredToken] = [*token.top, token]
    for candidate in candidates:  # Of two tokens with the same text, the likelier comes first.
        logprobs.setdefault(_token_text(spelling(candidate.token_id)), _finite(candidate.logprob))
    return logprobs


def echo_offsets(echo: Echo, spelling: Spelling) -> list[int]:
    """Return the character at which each token of an echoed prompt begins in its text."""
    text = echo.text.encode()
    offsets = []
    byte_offset = 0
    character_offset = 0
    for token in echo.tokens:
        offsets.append(character_offset)
        data = spelling(token.token_id)
        # A tokenizer may add a leading space, or a whole start token, that the text lacks.
        if not text.startswith(data, byte_offset):
            data = data[1:]
        if text.startswith(data, byte_offset):
            byte_offset += len(data)
            character_offset += count_characters(data)
    return offsets


def count_characters(data: bytes) -> int:
    """Count the UTF-8 characters that begin in these bytes."""
    return len(data.translate(None, _UTF8_CONTINUATION_BYTES))


def _token_text(data: bytes) -> str:
    """Return a token's text, or its escaped bytes if they are not whole characters."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_MIN_LOGPROB, logprob)
