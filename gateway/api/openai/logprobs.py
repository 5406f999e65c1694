"""Logprobs in the two shapes that OpenAI has."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from splitserve.reply import Candidate, Echo, ScoredToken

Json: TypeAlias = dict[str, Any]
Spelling: TypeAlias = Callable[[int], bytes]

_LEAST = -9999.0  # JSON has no infinity.
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def for_chat(tokens: Sequence[ScoredToken], spelling: Spelling) -> Json:
    def entry(token: ScoredToken | Candidate) -> Json:
        name = _name(spelling(token.token_id))
        return {"token": name, "logprob": _finite(token.logprob), "bytes": list(token.data)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def for_text(tokens: Sequence[ScoredToken], offsets: list[int], spelling: Spelling) -> Json:
    def likeliest(token: ScoredToken) -> Json | None:
        """With the token itself. Of two that are spelled alike, the likelier stands."""
        named: Json = {}
        candidates: list[Candidate | ScoredToken] = [*token.top, token]
        for each in candidates:
            named.setdefault(_name(spelling(each.token_id)), _finite(each.logprob))
        return None if token.logprob is None else named

    return {
        "tokens": [_name(spelling(token.token_id)) for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": list(map(likeliest, tokens)),
        "text_offset": offsets,
    }


def echo_offsets(echo: Echo, spelling: Spelling) -> list[int]:
    """Where each token begins. A tokenizer may add a start token or a space that the text lacks."""
    text, at, offsets, offset = echo.text.encode(), 0, [], 0
    for token in echo.tokens:
        offsets.append(offset)
        own = spelling(token.token_id)
        found = next((each for each in (own, own[1:]) if text.startswith(each, at)), b"")
        at, offset = at + len(found), offset + characters(found)
    return offsets


def characters(data: bytes) -> int:
    """How many begin in these bytes."""
    return len(data.translate(None, _CONTINUATIONS))


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_LEAST, logprob)
