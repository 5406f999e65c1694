"""What a caller gets back, as plain values: a stream of chunks, or whole completions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, TypeAlias

from splitserve.request import Trace

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finish:
    """Why a choice ended, and how many tokens it took."""

    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    trace: Trace
    matched_stop: str | None = None  # the text at which a stop string or a stop_regex ended it


@dataclass(frozen=True)
class Candidate:
    """One of the likeliest tokens at a position."""

    token_id: int
    logprob: float
    data: bytes  # what the token adds to the text


@dataclass(frozen=True)
class ScoredToken:
    """A token of the prompt or of the output, with its logprob."""

    token_id: int
    logprob: float | None  # None for a prompt's first token, and in a prompt that is not scored
    data: bytes  # what the token adds to the text
    top: tuple[Candidate, ...] = ()  # the likeliest tokens at its position


@dataclass(frozen=True)
class Echo:
    """The prompt's text and tokens, given back to a request that sets `echo`."""

    text: str
    tokens: Sequence[ScoredToken]


@dataclass(frozen=True)
class ToolCall:
    """The model's call of a tool.

    In a chunk this is a piece of a call, and only the call's first piece has `id` and `name`.
    """

    index: int  # which of the choice's calls it is
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class _Content:
    """The fields that a chunk and a completion share."""

    choice: int = 0  # The first prompt has the first `n` choices, the second the next `n`.
    echo: Echo | None = None
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[ScoredToken, ...] = ()

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The ids of the generated tokens."""
        return tuple(token.token_id for token in self.tokens)

    @property
    def logprobs(self) -> tuple[float, ...]:
        """The logprobs of the generated tokens."""
        return tuple(token.logprob for token in self.tokens if token.logprob is not None)


@dataclass(frozen=True, kw_only=True)
class Chunk(_Content):
    """A streamed piece of one choice. Only the choice's last chunk has a `finish`.

    The text can lag the tokens, while it might be part of a character or of a stop string.
    """

    finish: Finish | None = None


@dataclass(frozen=True, kw_only=True)
class Completion(_Content):
    """One whole choice."""

    finish: Finish


def collect(chunks: Iterable[Chunk]) -> list[Completion]:
    """Join the chunks of a finished stream into one completion for each choice, in order."""
    chunks_by_choice: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        chunks_by_choice.setdefault(chunk.choice, []).append(chunk)
    return [_join_chunks(chunks_by_choice[choice]) for choice in sorted(chunks_by_choice)]


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    """Join the streamed pieces of tool calls into whole calls."""
    pieces_by_call: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        pieces_by_call.setdefault(piece.index, []).append(piece)
    return tuple(
        replace(call[0], arguments="".join(piece.arguments for piece in call))
        for call in pieces_by_call.values()
    )


def _join_chunks(chunks: Sequence[Chunk]) -> Completion:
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
