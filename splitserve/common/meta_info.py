"""Describes a reply in the shape that SGLang calls `meta_info`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from splitserve.reply import Candidate, Echo, Finish, ScoredToken

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class LogprobsWanted(NamedTuple):
    """The logprobs that a request wants, in SGLang's terms."""

    start: int = -1  # logprob_start_len: where the prompt's logprobs begin, or -1 for none
    top: int = 0  # top_logprobs_num
    with_text: bool = False  # return_text_in_logprobs

    @property
    def echo_from(self) -> int | None:
        """The position of the first prompt token to list, or None to list none."""
        if self.start < 0:
            return None
        if self.start == 0:
            return 0  # The first token is listed too, without a logprob.
        return self.start + 1  # The logits at `start` score the token after it.


def meta_info(
    tokens: Sequence[ScoredToken],
    echo: Echo | None,
    finish: Finish | None,
    logprobs: LogprobsWanted | None,
) -> dict[str, Any]:
    """Return the `meta_info` of a reply so far. `finish` is None until the reply has ended."""
    info: dict[str, Any] = {"finish_reason": None, "completion_tokens": len(tokens)}
    if finish:
        info |= {
            "finish_reason": _finish_reason(finish, tokens),
            "prompt_tokens": finish.prompt_tokens,
            "cached_tokens": finish.trace.cached,
            "trace": asdict(finish.trace),
        }
    if logprobs:
        prompt_tokens = echo.tokens if echo else ()
        info |= logprob_fields("input", prompt_tokens, logprobs)
        info |= logprob_fields("output", tokens, logprobs)
    return info


def logprob_entry(token: ScoredToken | Candidate, with_text: bool = True) -> list[Any]:
    """Return a token as SGLang lists it: [logprob, token id, text or None]."""
    logprob = None if token.logprob is None else max(_MIN_LOGPROB, token.logprob)
    text = token.data.decode(errors="replace") if with_text else None
    return [logprob, token.token_id, text]


def logprob_fields(
    side: str, tokens: Sequence[ScoredToken], logprobs: LogprobsWanted
) -> dict[str, Any]:
    """Return the logprob fields of the prompt (`side` is "input") or of the reply ("output")."""
    entries = [logprob_entry(token, logprobs.with_text) for token in tokens]
    fields: dict[str, Any] = {f"{side}_token_logprobs": entries}
    if logprobs.top:
        top_lists = []
        for token in tokens:
            candidates = [logprob_entry(candidate, logprobs.with_text) for candidate in token.top]
            top_lists.append(candidates or None)
        fields[f"{side}_top_logprobs"] = top_lists
    return fields


def _finish_reason(finish: Finish, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    if finish.reason == "length":
        return {"type": "length", "length": finish.completion_tokens}
    end_token = tokens[-1].token_id if tokens else None
    return {"type": "stop", "matched": finish.matched_stop or end_token}
