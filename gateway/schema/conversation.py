"""Chat messages and tools, as callers send them through any front door."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AliasChoices, Field, PlainValidator, model_validator
from typing_extensions import TypedDict

from splitserve.gateway.schema.base import Document, StrictModel, invalid, read_document

_MAX_TOOL_BYTES = 1 << 20


class _TextPart(TypedDict):
    type: Literal["text"]
    text: str


def _text_content(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if isinstance(part, dict) and part.get("type") != "text":
            kind = repr(part.get("type"))[:50]
            raise ValueError(f"only text is supported, not a part of type {kind}")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise ValueError("must be a string or a list of text parts")
    return "\n".join(part["text"] for part in parts)


def _arguments(arguments: object) -> dict[str, Any] | str:
    """Templates want an object. Text that a model got wrong goes back to it as it was."""
    try:
        return read_document(arguments or {})
    except ValueError:
        if isinstance(arguments, str):
            return arguments
        raise


class CalledFunction(StrictModel):
    name: str
    arguments: Annotated[
        dict[str, Any] | str, PlainValidator(_arguments, json_schema_input_type=str)
    ] = {}

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name == "parsed_arguments"


class PastCall(StrictModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name == "index"


class Message(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str, PlainValidator(_text_content, json_schema_input_type=str | list[_TextPart])
    ] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[PastCall] = Field([], max_length=1024, fail_fast=True)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        """Clients send a reply back as they got it, with what their own library has added."""
        return name in (
            "annotations",
            "cache_control",
            "parsed",
            "refusal",
            "provider_specific_fields",
        )

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.function_call:
            self.tool_calls, self.function_call = [PastCall(function=self.function_call)], None
        if self.role == "function":
            self.role = "tool"
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self


class Function(StrictModel):
    name: str = Field(min_length=1, max_length=128, pattern=r'^[^"\\\x00-\x1f]+$')
    description: str | None = None
    parameters: Document | None = None
    strict: bool = False


class Tool(StrictModel):
    type: Literal["function"] = "function"
    function: Function


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required", "named"] = "auto"
    names: tuple[str, ...] | None = None  # None allows every tool


def _tool_choice(choice: Any) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"function": {"name": str(name)}}:
            return ToolChoice("named", (name,))
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            named = [
                _tool_choice(tool)
                for tool in tools[:512]
                if isinstance(tool, dict) and "function" in tool
            ]
            return ToolChoice(mode, tuple(name for each in named for name in each.names or ()))
    raise ValueError('must be "auto", "none" or "required", or name functions')


class Conversation(StrictModel):
    messages: list[Message] = Field(min_length=1, max_length=16384, fail_fast=True)
    tools: list[Tool] = Field([], max_length=512, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice,
        PlainValidator(
            _tool_choice,
            json_schema_input_type=Literal["auto", "none", "required"] | dict[str, Any],
        ),
    ] = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    chat_template_kwargs: Document = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return (name == "add_special_tokens" and value is False) or super().is_inert(name, value)

    @property
    def must_call(self) -> bool:
        return self.tool_choice.mode in ("required", "named")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and self.tool_choice.mode != "named"

    @property
    def callable_tools(self) -> dict[int, Function]:
        """By their place in `tools`."""
        choice = self.tool_choice
        return {
            index: tool.function
            for index, tool in enumerate(self.tools)
            if choice.mode != "none"
            and (choice.names is None or tool.function.name in choice.names)
        }

    def tool_definitions(self) -> list[dict[str, Any]]:
        fields = {"name", "description", "parameters"}
        functions = (
            {name: value for name, value in tool.function if name in fields and value is not None}
            for tool in self.tools
        )
        return [{"type": "function", "function": function} for function in functions]

    @model_validator(mode="after")
    def _check_tools_and_final_message(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise invalid("tools", "two tools have the same name")
        if len(orjson.dumps(self.tool_definitions())) > _MAX_TOOL_BYTES:
            raise invalid("tools", f"are larger than {_MAX_TOOL_BYTES >> 20} MiB together")
        if self.must_call and not self.callable_tools:
            raise invalid("tool_choice", "asks for a tool that is not in tools")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the final message is not the assistant's")
        return self
