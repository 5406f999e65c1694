"""The body of a request to the Responses API."""

from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.responses.tools import (
    CUSTOM_ARGUMENT,
    OfferedTool,
    ToolOrNamespace,
    flat_name,
    offered_tools,
)
from splitserve.gateway.schema.base import Document, StrictModel, invalid, parse
from splitserve.gateway.schema.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    THINKING_BUDGET,
    Content,
    Conversation,
)
from splitserve.gateway.schema.generation_fields import Unsupported
from splitserve.gateway.schema.images import images_in, place_images
from splitserve.gateway.schema.options import SingleChoiceOptions

_CALL_TYPES = "function_call", "custom_tool_call"
_LOGPROBS = "message.output_text.logprobs"


class InputItem(StrictModel):
    """A message, a thought, a tool call or a call's output. Each uses some of these fields."""

    unsupported_fields = dict.fromkeys(
        ("tool_calls", "tool_call_id"), Unsupported(advice="a call and its output are items")
    )

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = Field("", validation_alias=AliasChoices("content", "output"))
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = Field("", validation_alias=AliasChoices("arguments", "input"))
    tools: list[ToolOrNamespace] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_from_assistant(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", *_CALL_TYPES)

    def chat_call(self) -> Json:
        """Return a call as a chat message has it."""
        is_custom = self.type == "custom_tool_call"
        arguments = {CUSTOM_ARGUMENT: self.arguments} if is_custom else self.arguments
        function = {"name": flat_name(self.name, self.namespace), "arguments": arguments}
        return {"id": self.call_id, "function": function}

    @model_validator(mode="before")
    @classmethod
    def _refuse_reference(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("type") == "item_reference":
            raise ValueError("a gateway keeps no items, so send the item itself")
        return fields

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.type == "message" and not self.role:
            raise ValueError("a message needs a role")
        if images_in(self.summary) or (self.is_from_assistant and images_in(self.content)):
            raise ValueError("an item of the assistant's cannot have an image")
        return self


class Reasoning(StrictModel):
    """How hard the model thinks, and for how many tokens at most."""

    effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class TextFormat(StrictModel):
    """The form of a reply: free text, any JSON object, or JSON that matches a schema."""

    unsupported_fields = dict.fromkeys(
        ("json_schema", "properties", "items", "anyOf", "enum", "$ref"),
        Unsupported(advice="put the schema in the field schema"),
    )

    type: Literal["text", "json_object", "json_schema"]
    document: Document = Field({"type": "object"}, alias="schema")


class TextConfig(StrictModel):
    """The settings for a reply's text."""

    format: TextFormat = Field(default_factory=lambda: TextFormat.model_validate({"type": "text"}))


def _text_as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(SingleChoiceOptions):
    """A request for the model's next response. `input` is the whole history."""

    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_text_as_items, json_schema_input_type=str | list[InputItem]),
    ]
    instructions: str | None = None
    tools: list[ToolOrNamespace] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Document = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    thinking_budget: int | None = THINKING_BUDGET
    text: TextConfig = Field(default_factory=TextConfig)
    chat_template_kwargs: Document = Field({})
    include: list[str] = Field([], max_length=64, fail_fast=True)
    metadata: Document = Field({})
    stream: bool = False

    @cached_property
    def offered(self) -> list[OfferedTool]:
        """The tools that the model can call."""
        return list(offered_tools([*self.tools, *(t for item in self.input for t in item.tools)]))

    def conversation(self) -> Conversation:
        """Return the prompt. The assistant's consecutive items become one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for index, item in enumerate(self.input):
            name = "content" if item.type == "message" else "output"
            place_images(item.content, f"input.{index}.{name}")
        items = [item for item in self.input if item.type != "additional_tools"]
        for is_from_assistant, group in groupby(items, key=lambda item: item.is_from_assistant):
            run = list(group)
            messages += [_assistant_message(run)] if is_from_assistant else map(_message, run)
        budget = self.reasoning.max_tokens if self.thinking_budget is None else self.thinking_budget
        fields = {
            "messages": messages,
            "tools": [{"function": each.tool.function(each.flat_name)} for each in self.offered],
            "tool_choice": _chat_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "thinking_budget": budget,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return parse(Conversation, fields)

    @model_validator(mode="after")
    def _apply_format(self) -> Self:
        if _LOGPROBS in self.include:
            raise invalid("include", f"{_LOGPROBS} is not supported: use /v1/chat/completions")
        if self.text.format.type != "text":
            if self.constraint_fields:
                raise invalid("text.format", f"cannot be combined with {self.constraint_fields[0]}")
            self.json_schema = self.text.format.document
        return self


def _message(item: InputItem) -> Json:
    if item.type == "message":
        return {"role": item.role, "content": item.content}
    return {"role": "tool", "tool_call_id": item.call_id, "content": item.content}


def _assistant_message(items: list[InputItem]) -> Json:
    thoughts = [item.content or item.summary for item in items if item.type == "reasoning"]
    return {
        "role": "assistant",
        "content": "".join(item.content for item in items if item.type == "message") or None,
        "reasoning_content": "".join(thoughts),
        "tool_calls": [item.chat_call() for item in items if item.type in _CALL_TYPES],
    }


def _chat_tool_choice(choice: object) -> object:
    """Return a `tool_choice` as chat completions write it. One that is not valid stays as it is."""
    match choice:
        case {"type": "allowed_tools", "tools": list(tools), **others}:
            allowed = [_chat_tool_choice(tool) for tool in tools]
            return {"allowed_tools": {"mode": others.get("mode", "auto"), "tools": allowed}}
        case {"name": str(name), "namespace": str(namespace)}:
            return {"function": {"name": flat_name(name, namespace)}}
        case {"name": str(name)}:
            return {"function": {"name": name}}
    return choice
