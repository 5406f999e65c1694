"""The shape of this dialect's reply, for the OpenAPI document."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from splitserve.request import Trace


class OutputItem(TypedDict):
    """A thought or a message, which has `content`, or a call, which has a `name`."""

    id: str
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    status: Literal["completed", "incomplete"]
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[dict[str, Any]]]
    summary: NotRequired[list[Any]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseUsage(TypedDict):
    """The tokens of the prompt and of the reply."""

    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseReply(TypedDict):
    """The model's response. It is incomplete if it has reached `max_output_tokens`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    tools: list[Any]
    tool_choice: str
    parallel_tool_calls: bool | None
    temperature: float | None
    top_p: float | None
    max_output_tokens: int | None
    metadata: dict[str, Any] | None
    store: bool
    error: None
    incomplete_details: dict[str, str] | None
    usage: ResponseUsage
    trace: Trace
