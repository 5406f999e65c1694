"""A request and its results, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class Params:
    """Generation settings, with every default already resolved by the gateway."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token
    seed: int  # unsigned, 64 bits
    end_tokens: frozenset[int]


@dataclass(frozen=True)
class Request:
    """All that decides an answer. To resume on any worker, submit it with the output so far."""

    prompt: tuple[int, ...]
    namespace: bytes
    params: Params | None  # None asks only for the prompt's keys and values
    output: tuple[int, ...] = ()

    @property
    def max_length(self) -> int:
        return len(self.prompt) + (self.params.max_tokens if self.params else 0)


@dataclass(frozen=True)
class Trace:
    """Where a request's work went. `cached` and `computed` add up to the prompt's tokens."""

    cached: int = 0
    computed: int = 0
    transferred: int = 0
    queue_ms: float = 0
    prefill_ms: float = 0
    transfer_ms: float = 0
    decode_ms: float = 0

    @classmethod
    def read(cls, message: object) -> "Trace":
        """From a protobuf message with the same fields."""
        return cls(*[getattr(message, name) for name in cls.__dataclass_fields__])


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    finish: FinishReason | None
    trace: Trace  # up to this token, since a stop string can end a request at any of them


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    trace: Trace


@dataclass(frozen=True)
class Chunk:
    """A piece of a completion. Its text can lag its tokens. Only the last has a `finish`."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish: Finish | None


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish: Finish


def collect(chunks: Sequence[Chunk]) -> Completion:
    """A reply that is not streamed is its stream, joined."""
    finish = chunks[-1].finish
    assert finish is not None
    return Completion(
        "".join(chunk.text for chunk in chunks),
        tuple(token for chunk in chunks for token in chunk.token_ids),
        tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        finish,
    )
