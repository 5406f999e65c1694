"""A request and the tokens that answer it, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 2048  # over all of a request's prompts

GrammarBackend: TypeAlias = Literal["auto", "xgrammar", "llguidance"]


@dataclass(frozen=True)
class SamplingParams:
    """Generation settings, with every default already resolved by the gateway."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token
    seed: int  # unsigned, 64 bits
    end_tokens: frozenset[int]
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    top_logprobs: int = 0


@dataclass(frozen=True)
class GrammarPart:
    kind: Literal["json_schema", "regex", "ebnf"]
    source: str
    field: str  # where the caller gave it, for errors


@dataclass(frozen=True)
class Grammar:
    """What the output must match: Lark rules, in which `@g0` stands for the first part."""

    rules: str
    parts: tuple[GrammarPart, ...]
    backend: GrammarBackend = "auto"


@dataclass(frozen=True)
class Scoring:
    """Asks for the logprob of `targets[i]` under the logits at position `start + i`."""

    start: int
    targets: tuple[int, ...]
    top_logprobs: int

    @property
    def end(self) -> int:
        return self.start + len(self.targets)

    def between(self, start: int, end: int) -> "Scoring | None":
        start = max(start, self.start)
        targets = self.targets[start - self.start : max(0, end - self.start)]
        return Scoring(start, targets, self.top_logprobs) if targets else None


@dataclass(frozen=True)
class Request:
    """All that decides an answer. To resume on any worker, submit it with the output so far."""

    prompt: tuple[int, ...]
    namespace: bytes
    params: SamplingParams | None  # None asks only for the prompt's keys and values
    output: tuple[int, ...] = ()
    grammar: Grammar | None = None
    scoring: Scoring | None = None
    adapter: str = ""  # the digest of its content

    @property
    def max_length(self) -> int:
        return len(self.prompt) + (self.params.max_tokens if self.params else 0)


@dataclass(frozen=True)
class Source:
    """A worker that a prompt's pages can come from."""

    address: str
    cached_tokens: int | None = None  # If set, it only lends from its cache, about this many.
    lenders: tuple["Source", ...] = ()  # where it can in turn get the prompt's start
    context: Mapping[str, str] = field(default_factory=dict)  # for its logs and spans


class Retention(NamedTuple):
    """A hint that a program will come back for its pages."""

    program: str
    seconds: float


class Score(NamedTuple):
    """A token's logprob under the model's own distribution, and the likeliest tokens there."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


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
    drafted: int = 0  # guesses that were checked
    accepted: int = 0  # those that were right
    cached_host: int = 0  # of the cached, those that were loaded from host memory
    cached_storage: int = 0  # and from storage

    @classmethod
    def read(cls, message: object) -> "Trace":
        """From a protobuf message with the same fields."""
        return cls(*[getattr(message, name) for name in cls.__dataclass_fields__])


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    finish: Literal["stop", "length"] | None
    trace: Trace  # up to this token, since a stop string can end a request at any of them
    prompt_scores: tuple[Score, ...] = ()  # on the first token, if the request has a `scoring`


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the prefix that they have in common."""
    low, high = 0, min(len(one), len(other))
    while low < high:  # Slices are compared far faster than their items.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
