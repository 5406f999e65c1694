"""The shapes of this dialect's replies, for the OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from splitserve.gateway.api.http.shapes import CachedTokens


class PoolingUsage(TypedDict):
    """The tokens of all the inputs."""

    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class _Envelope(TypedDict):
    id: str
    model: str
    usage: PoolingUsage


class Vector(TypedDict):
    """One input's embedding, as numbers, or as the base64 of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Vectors(_Envelope):
    """An embedding for each input, in their order."""

    object: Literal["list"]
    data: list[Vector]


class RankedDocument(TypedDict):
    """A document's place in the request, and its score."""

    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(_Envelope):
    """The documents, with the most relevant first."""

    results: list[RankedDocument]
