"""What a caller gets back, as plain values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, TypeAlias

from splitserve.request import Trace

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    trace: Trace
    matched_stop: str | None = None  # the text at which a stop string or a stop_regex ended it


@dataclass(frozen=True)
class Candidate:
    token_id: int
    logprob: float
    data: bytes  # what the token adds to the text


@dataclass(frozen=True)
class ScoredToken:
    token_id: int
    logprob: float | None  # None for a prompt's first token, and in a prompt that is not scored
    data: bytes
    top: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class Echo:
    """The prompt, given back."""

    text: str
    tokens: tuple[ScoredToken, ...]


@dataclass(frozen=True)
class ToolCall:
    """In a chunk this is a piece of a call, and only its first piece has `id` and `name`."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class _Content:
    choice: int = 0  # prompt after prompt, `n` for each
    echo: Echo | None = None
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[ScoredToken, ...] = ()

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(token.token_id for token in self.tokens)

    @property
    def logprobs(self) -> tuple[float, ...]:
        return tuple(token.logprob for token in self.tokens if token.logprob is not None)


@dataclass(frozen=True, kw_only=True)
class Chunk(_Content):
    """A piece of one choice. Its text can lag its tokens. Only the last has a `finish`."""

    finish: Finish | None = None


@dataclass(frozen=True, kw_only=True)
class Completion(_Content):
    finish: Finish


def collect(chunks: Iterable[Chunk]) -> list[Completion]:
    """A reply that is not streamed is its stream, joined."""
    choices: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        choices.setdefault(chunk.choice, []).append(chunk)
    return [_join(choices[choice]) for choice in sorted(choices)]


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        call = calls.get(piece.index)
        calls[piece.index] = (
            replace(call, arguments=call.arguments + piece.arguments) if call else piece
        )
    return tuple(calls.values())


def _join(chunks: Sequence[Chunk]) -> Completion:
    finish = chunks[-1].finish
    assert finish is not None
    return Completion(
        choice=chunks[0].choice,
        echo=chunks[0].echo,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=join_calls(chain.from_iterable(chunk.tool_calls for chunk in chunks)),
        tokens=tuple(chain.from_iterable(chunk.tokens for chunk in chunks)),
        finish=finish,
    )
