"""A tokenized request and the tokens that answer it, as the values that workers deal in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 2048  # over all of a request's prompts

GrammarBackend: TypeAlias = Literal["auto", "xgrammar", "llguidance", "outlines"]
RequestKind: TypeAlias = Literal["generate", "prefill", "embed"]
PoolingMode: TypeAlias = Literal[
    "lasttoken", "mean", "weightedmean"
]  # sentence-transformers' words

# What a worker must say that it knows before it is sent a request that needs it. A worker of an
# older version would ignore the request's field, and give a wrong answer, or lack its service.
FEATURES = ("allowed_tokens", "banned_sequences", "thought_limit", "embed")
IMAGES = "images"  # the feature of a worker that has a vision tower


class ThoughtLimit(NamedTuple):
    """The most tokens that a thought may have, and the tokens that mark where a thought is.

    Once a thought has `max_tokens` tokens, those of `closing` are forced, and the answer follows.
    They override `allowed_tokens` and `banned_sequences`, but wait until a grammar admits them.
    """

    max_tokens: int
    opening: tuple[int, ...]  # It is empty if the prompt has already opened the thought.
    closing: tuple[int, ...]
    endings: tuple[tuple[int, ...], ...]  # the ways in which the model ends a thought itself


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
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token id and its bias
    top_logprobs: int = 0
    # These two hold for the end tokens too, unless nothing else can follow. None allows any token.
    allowed_tokens: frozenset[int] | None = None
    # The last token of each is masked whenever the output ends in the ones before it.
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    thought_limit: ThoughtLimit | None = None

    @property
    def features(self) -> frozenset[str]:
        """Those of `FEATURES` that a worker needs in order to honour these settings."""
        is_used = {
            "allowed_tokens": self.allowed_tokens is not None,
            "banned_sequences": bool(self.banned_sequences),
            "thought_limit": self.thought_limit is not None,
        }
        return frozenset(filter(is_used.get, is_used))

    @property
    def token_sequences(self) -> list[tuple[int, ...]]:
        """The sequences of tokens that these settings look for or force. None may be empty."""
        sequences = list(self.banned_sequences)
        if limit := self.thought_limit:
            sequences += [limit.closing, *limit.endings]
            if limit.opening:
                sequences.append(limit.opening)
        return sequences


@dataclass(frozen=True)
class GrammarPart:
    """One constraint as the caller wrote it: a JSON schema, a regular expression or EBNF."""

    kind: Literal["json_schema", "regex", "ebnf"]
    source: str
    field: str  # the request's field that it came from, which errors name


@dataclass(frozen=True)
class Grammar:
    """What the output must match: Lark rules, in which `@g0`, `@g1`, ... stand for the parts."""

    rules: str
    parts: tuple[GrammarPart, ...]
    backend: GrammarBackend = "auto"


@dataclass(frozen=True)
class Scoring:
    """A request for the logprobs of some of a prompt's tokens.

    The logprob of `targets[i]` is taken from the logits at position `start + i`.
    """

    start: int
    targets: tuple[int, ...]
    top_logprobs: int

    @property
    def end(self) -> int:
        """The position after the last one that is scored."""
        return self.start + len(self.targets)

    def between(self, start: int, end: int) -> "Scoring | None":
        """Return the scoring of the positions from `start` up to `end`, or None if it is empty."""
        start = max(start, self.start)
        targets = self.targets[start - self.start : max(0, end - self.start)]
        if not targets:
            return None
        return Scoring(start=start, targets=targets, top_logprobs=self.top_logprobs)


@dataclass(frozen=True)
class Pooling:
    """A request for one vector, made of the model's outputs for a prompt's tokens."""

    mode: PoolingMode
    start: int = 0  # the first position that counts in a mean
    # If there are any, their logits are pooled. Otherwise the hidden states are, or the score.
    label_tokens: tuple[int, ...] = ()


class ImageSpan(NamedTuple):
    """The tokens of a prompt whose embeddings come from one tile of an image, row after row.

    A tile is what the vision tower takes at once. For most models it is the whole image.
    """

    key: bytes  # It covers the file, the processor's settings, and which of the tiles this is.
    start: int
    height: int  # in tokens, as is the width
    width: int

    @property
    def num_tokens(self) -> int:
        return self.height * self.width

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.start + self.height * self.width


class Tile(NamedTuple):
    """A tile's pixels. The tower takes each channel times its scale, plus its offset."""

    data: bytes | bytearray  # [y, x, RGB]
    scales: Sequence[float]
    offsets: Sequence[float]


@dataclass(frozen=True)
class Request:
    """A tokenized request for one choice, with everything that decides its answer.

    To resume it on any worker, submit it again with the tokens so far in `output`.
    """

    prompt: tuple[int, ...]
    namespace: bytes  # from `page_hash.namespace`: only requests with the same one share pages
    params: SamplingParams | None  # None unless it generates
    output: tuple[int, ...] = ()  # what was generated before the request was resumed
    grammar: Grammar | None = None
    scoring: Scoring | None = None
    adapter: str = ""  # the digest of a LoRA adapter's content, or empty for the base model
    pooling: Pooling | None = None  # only without `params`
    images: tuple[ImageSpan, ...] = ()  # in order. A worker that needs their pixels asks for them.

    @property
    def kind(self) -> RequestKind:
        """What the request asks for: tokens, only its prompt's pages, or an `Embedding`."""
        if self.params:
            return "generate"
        return "embed" if self.pooling else "prefill"

    @property
    def first_pooled_position(self) -> int:
        """The first position whose output an "embed" request needs. No cache can hold that."""
        assert self.pooling
        return len(self.prompt) - 1 if self.pooling.mode == "lasttoken" else self.pooling.start

    @property
    def max_length(self) -> int:
        """The largest number of tokens that the prompt and the output can reach together."""
        max_tokens = self.params.max_tokens if self.params else 0
        return len(self.prompt) + max_tokens

    @property
    def features(self) -> frozenset[str]:
        """Those of `FEATURES` that a worker needs in order to serve this request."""
        if self.pooling:
            return frozenset({"embed"})
        features = self.params.features if self.params else frozenset()
        return features | {IMAGES} if self.images else features


@dataclass(frozen=True)
class Source:
    """A worker that a prompt's pages can come from."""

    address: str
    # If this is set, the worker computes nothing, and serves about this many tokens from its cache.
    cached_tokens: int | None = None
    # The workers from which it may fetch the prompt's start.
    prefix_sources: tuple["Source", ...] = ()
    context: Mapping[str, str] = field(default_factory=dict)  # the request's `tracing.Context`
    min_tokens: int = 0  # If fewer tokens than this are missing, they are sooner computed in place.

    @property
    def computes(self) -> bool:
        """Whether it computes the pages that it lacks, rather than serving only from a cache."""
        return self.cached_tokens is None


class Precedence(NamedTuple):
    """Whose a request is, and how urgent among theirs. It decides only when the request runs."""

    tenant: str = ""
    priority: float = 0  # Higher goes first.


NO_PRECEDENCE = Precedence()


class Retention(NamedTuple):
    """A hint that a program will come back for its pages, which should be evicted last."""

    program: str
    seconds: float  # counted from the end of the program's latest request


class Score(NamedTuple):
    """A token's logprob under the model's own distribution, and the likeliest tokens there."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # pairs of a token id and its logprob


@dataclass(frozen=True)
class Trace:
    """Where a request's tokens came from, and where its time went.

    `cached` and `computed` add up to the prompt's tokens.
    """

    cached: int = 0  # prompt tokens that were found in a cache
    computed: int = 0  # prompt tokens that had to be computed
    transferred: int = 0  # tokens whose keys and values were fetched from another worker
    queue_ms: float = 0
    prefill_ms: float = 0
    transfer_ms: float = 0
    decode_ms: float = 0
    drafted: int = 0  # draft tokens that speculative decoding checked
    accepted: int = 0  # draft tokens that were kept
    cached_host: int = 0  # cached tokens that were loaded from host memory
    cached_storage: int = 0  # cached tokens that were loaded from storage
    recomputed: int = 0  # computed tokens that matched a cache, which lacked a snapshot for them
    image_tokens: int = 0  # prompt tokens that stand for images
    encode_ms: float = 0  # the part of `prefill_ms` in which the vision tower ran

    @classmethod
    def read(cls, message: Any) -> "Trace":
        """Build a trace from a protobuf message with the same fields."""
        return cls(
            cached=message.cached,
            computed=message.computed,
            transferred=message.transferred,
            queue_ms=message.queue_ms,
            prefill_ms=message.prefill_ms,
            transfer_ms=message.transfer_ms,
            decode_ms=message.decode_ms,
            drafted=message.drafted,
            accepted=message.accepted,
            cached_host=message.cached_host,
            cached_storage=message.cached_storage,
            recomputed=message.recomputed,
            image_tokens=message.image_tokens,
            encode_ms=message.encode_ms,
        )


@dataclass(slots=True)
class Token:
    """One generated token, as a worker reports it. It is not frozen only because that is slow."""

    id: int
    logprob: float
    # Tokens share one `Trace` for as long as only their decode time grows. See `full_trace`.
    trace: Trace
    untraced_ms: float = 0  # the decode time since `trace` was taken
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, as pairs of id and logprob
    finish: Literal["stop", "length"] | None = None  # why the output ends, on its last token
    prompt_scores: Sequence[Score] = ()  # on the first token, if the request has a `scoring`

    @property
    def is_plain(self) -> bool:
        """True if it has an earlier token's trace, and neither top logprobs nor a finish reason."""
        return self.untraced_ms > 0 and not self.top and not self.finish

    @property
    def full_trace(self) -> Trace:
        """The request's work up to this token, since a stop string can end it at any token."""
        if not self.untraced_ms:
            return self.trace
        return replace(self.trace, decode_ms=round(self.trace.decode_ms + self.untraced_ms, 3))


class Embedding(NamedTuple):
    """The answer to a request with a `Pooling`."""

    values: bytes  # little-endian float32
    trace: Trace


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences of the same type."""
    # A binary search, because Python compares slices far faster than it loops over items.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
