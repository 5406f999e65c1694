"""The shapes of this dialect's replies, for the OpenAPI document."""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from splitserve.request import Trace


class MetaInfo(TypedDict):
    """What is known of a choice. A logprob is listed as [logprob, token id, text or null]."""

    id: str
    finish_reason: dict[str, Any]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    trace: Trace
    input_token_logprobs: NotRequired[list[list[Any]]]
    output_token_logprobs: NotRequired[list[list[Any]]]
    input_top_logprobs: NotRequired[list[list[list[Any]] | None]]
    output_top_logprobs: NotRequired[list[list[list[Any]] | None]]


class Generated(TypedDict):
    """One choice. It has an index if the reply is a list of several."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]


class ModelInfo(TypedDict):
    """The model, and the port of the gRPC API."""

    model_path: str
    tokenizer_path: str
    is_generation: bool
    max_model_len: int | None
    grpc_port: int
