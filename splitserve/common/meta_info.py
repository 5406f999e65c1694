"""A reply's facts in the shape that SGLang calls `meta_info`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from splitserve.reply import Candidate, Echo, Finish, ScoredToken

_LEAST = -9999.0  # JSON has no infinity.


class LogprobsWanted(NamedTuple):
    start: int = -1  # of the prompt's; -1 asks for none of them
    top: int = 0
    with_text: bool = False

    @property
    def echo_from(self) -> int | None:
        """The logits at `start` score the token after it. From 0, the first token is listed too."""
        return None if self.start < 0 else self.start and self.start + 1


def meta_info(
    tokens: Sequence[ScoredToken],
    echo: Echo | None,
    finish: Finish | None,
    logprobs: LogprobsWanted | None,
) -> dict[str, Any]:
    info: dict[str, Any] = {"finish_reason": None, "completion_tokens": len(tokens)}
    if finish:
        info |= {
            "finish_reason": _reason(finish, tokens),
            "prompt_tokens": finish.prompt_tokens,
            "cached_tokens": finish.trace.cached,
            "trace": asdict(finish.trace),
        }
    if logprobs:
        for side, own in (("input", echo.tokens if echo else ()), ("output", tokens)):
            info[f"{side}_token_logprobs"] = [entry(token, logprobs.with_text) for token in own]
            if logprobs.top:
                info[f"{side}_top_logprobs"] = [
                    [entry(each, logprobs.with_text) for each in token.top] or None for token in own
                ]
    return info


def entry(token: ScoredToken | Candidate, with_text: bool = True) -> list[Any]:
    logprob = None if token.logprob is None else max(_LEAST, token.logprob)
    return [logprob, token.token_id, token.data.decode(errors="replace") if with_text else None]


def _reason(finish: Finish, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    if finish.reason == "length":
        return {"type": "length", "length": finish.completion_tokens}
    end_token = tokens[-1].token_id if tokens else None
    return {"type": "stop", "matched": finish.matched_stop or end_token}
