"""The shapes of this dialect's replies, for the OpenAPI document."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from splitserve.gateway.api.http.shapes import CachedTokens
from splitserve.request import Trace


class Usage(TypedDict):
    """A prompt's tokens count once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class FunctionCall(TypedDict):
    """A function's name, and its arguments as JSON text."""

    name: str
    arguments: str


class MessageToolCall(TypedDict):
    """A call that the model asks for."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    """A choice's message. Its content is null if it has only calls."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]
    function_call: NotRequired[FunctionCall]


class TokenLogprob(TypedDict):
    """A token's logprob, and the likeliest tokens at its position."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class MessageLogprobs(TypedDict):
    """The logprobs of a message's tokens."""

    content: list[TokenLogprob]
    refusal: None


class CompletionLogprobs(TypedDict):
    """Lists with an item for each token. A prompt's first token has no logprob."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _PromptDetails(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, Any] | None]


class _Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]
    token_ids: NotRequired[list[int]]


class ChatChoice(_Choice):
    """One answer to a conversation."""

    message: AssistantMessage
    logprobs: MessageLogprobs | None


class TextChoice(_Choice, _PromptDetails):
    """One continuation of a prompt."""

    text: str
    logprobs: CompletionLogprobs | None


class _Reply(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    trace: Trace


class ChatCompletion(_Reply, _PromptDetails):
    """The reply to a conversation."""

    choices: list[ChatChoice]


class TextCompletion(_Reply):
    """The reply to some prompts, with the choices of each in turn."""

    choices: list[TextChoice]


class Tokens(TypedDict):
    """A text's token ids. The limit is null while no worker is ready."""

    tokens: list[int]
    count: int
    max_model_len: int | None


class Text(TypedDict):
    """The text of some token ids."""

    text: str


class ModelCard(TypedDict):
    """The model, or an adapter, whose `parent` is the model."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    parent: NotRequired[str]


class ModelList(TypedDict):
    """The model under each of its names, and then its adapters."""

    object: Literal["list"]
    data: list[ModelCard]
