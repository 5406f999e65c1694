"""Chat messages and tools, as callers send them through any API."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias

import orjson
from pydantic import AliasChoices, Field, PlainValidator, model_validator
from typing_extensions import TypedDict

from splitserve.gateway.schema import synonyms
from splitserve.gateway.schema.base import Document, StrictModel, invalid, read_document
from splitserve.gateway.schema.generation_fields import Unsupported
from splitserve.gateway.schema.images import ImageSource, images_in, join_parts, place_images

MAX_TOOLS = 512
MAX_MESSAGES = 16384
_MAX_TOOL_BYTES = 1 << 20  # of all definitions together
# The key of the text in each type of part that has any.
_TEXT_KEYS = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
    ),
    "refusal": "refusal",
}
_NOT_CONTENT = "must be a string or a list of parts"
# The most tokens in a thought, under our name, vLLM's, SGLang's and llama.cpp's. -1 is no limit.
THINKING_BUDGET: Any = Field(
    None,
    ge=-1,
    lt=2**31,
    validation_alias=AliasChoices(
        "thinking_budget", "thinking_token_budget", "max_thinking_tokens", "thinking_budget_tokens"
    ),
)


class _TextPart(TypedDict):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


class _ImageUrl(TypedDict):
    """A data: URL, or one of a host that the server may fetch from."""

    url: str


class _ImagePart(TypedDict):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: _ImageUrl


def _read_content(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(_NOT_CONTENT)
    return join_parts([_read_part(part, index) for index, part in enumerate(content)])


def _read_part(part: Any, index: int) -> str | ImageSource:
    match part:
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
            return ImageSource(url, part=index)
        case {"type": "image_url" | "input_image"}:
            raise ValueError(f"part {index} needs an image_url, since a gateway keeps no files")
        case {"type": str(kind)} if kind in _TEXT_KEYS:
            if isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                return text
        case dict():
            part_type = part.get("type")
            raise ValueError(f"takes text and image_url, not a part of type {part_type!r:.50}")
    raise ValueError(_NOT_CONTENT)


Content: TypeAlias = Annotated[
    str, PlainValidator(_read_content, json_schema_input_type=str | list[_TextPart | _ImagePart])
]


def _read_arguments(arguments: object) -> dict[str, Any] | str:
    """Return a call's arguments as an object, which is what chat templates expect.

    A string that is not a usable JSON object is returned unchanged. The model wrote it in an
    earlier turn, and should see what it wrote.
    """
    try:
        return read_document(arguments or {})
    except ValueError:
        if isinstance(arguments, str):
            return arguments
        raise


class CalledFunction(StrictModel):
    """The function that a tool call names, and the arguments of the call."""

    name: str
    arguments: Annotated[
        dict[str, Any] | str, PlainValidator(_read_arguments, json_schema_input_type=str)
    ] = {}


class PastCall(StrictModel):
    """A tool call that the assistant made earlier in the conversation."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(StrictModel):
    """One message of a conversation."""

    unsupported_fields = {
        "tools": Unsupported(advice="list them in the request's own tools"),
        "audio": Unsupported(advice="input is text and images"),
        "images": Unsupported(advice="put each in content, as a part of type image_url"),
        **dict.fromkeys(("partial", "prefix"), Unsupported((False,), "use continue_final_message")),
    }

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[PastCall] = Field([], max_length=1024, fail_fast=True)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _normalize_and_check_role(self) -> Self:
        # `function_call` and the role "function" are OpenAI's legacy forms.
        if self.function_call:
            self.tool_calls = [PastCall(function=self.function_call)]
            self.function_call = None
        if self.role == "function":
            self.role = "tool"
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        if self.role == "assistant" and images_in(self.content):
            raise ValueError("an assistant message cannot have an image")
        return self


class Function(StrictModel):
    """A function that the model may call. With `strict`, its arguments must match `parameters`."""

    unsupported_fields = dict.fromkeys(
        ("input_schema", "inputSchema", "params", "schema"), Unsupported(advice="use parameters")
    )

    name: str = Field(min_length=1, max_length=128, pattern=r'^[^"\\\x00-\x1f]+$')
    description: str | None = None
    parameters: Document | None = None
    strict: bool = False


class Tool(StrictModel):
    """A tool that is offered to the model."""

    type: Literal["function"] = "function"
    function: Function


@dataclass(frozen=True)
class ToolChoice:
    """The parsed `tool_choice`: whether the model must call a tool, and which tools it may call."""

    mode: Literal["auto", "none", "required", "named"] = "auto"
    names: tuple[str, ...] | None = None  # None allows every tool.

    def allows(self, name: str) -> bool:
        """Return whether the model may call the tool with this name."""
        return self.mode != "none" and (self.names is None or name in self.names)


def _read_tool_choice(choice: Any) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(mode=choice)
        case {"function": {"name": str(name)}}:
            return ToolChoice(mode="named", names=(name,))
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            names: list[str] = []
            for tool in tools[:MAX_TOOLS]:
                if isinstance(tool, dict) and "function" in tool:
                    names += _read_tool_choice(tool).names or ()
            return ToolChoice(mode=mode, names=tuple(names))
    raise ValueError('must be "auto", "none" or "required", or name functions')


class Conversation(StrictModel):
    """A chat prompt: its messages, its tools and the settings for the chat template."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice,
        PlainValidator(
            _read_tool_choice,
            json_schema_input_type=Literal["auto", "none", "required"] | dict[str, Any],
        ),
    ] = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    chat_template_kwargs: Document = {}
    reasoning_effort: str | None = None
    thinking_budget: int | None = THINKING_BUDGET
    separate_reasoning: bool = True  # Without it, thoughts stay in the text, with their markers.
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @classmethod
    def restate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return synonyms.with_thinking(super().restate(fields))

    @property
    def images(self) -> list[ImageSource]:
        """Return the images of all the messages."""
        return [image for message in self.messages for image in images_in(message.content)]

    @property
    def must_call(self) -> bool:
        """Return whether the reply must consist of tool calls."""
        return self.tool_choice.mode in ("required", "named")

    @property
    def may_call_several(self) -> bool:
        """Return whether the reply may hold more than one tool call."""
        return self.parallel_tool_calls and self.tool_choice.mode != "named"

    @property
    def callable_tools(self) -> dict[int, Function]:
        """Return the functions that `tool_choice` allows, by their index in `tools`."""
        return {
            index: tool.function
            for index, tool in enumerate(self.tools)
            if self.tool_choice.allows(tool.function.name)
        }

    def tool_definitions(self) -> list[dict[str, Any]]:
        """Return all the tools in the form that chat templates take."""
        definitions = []
        for tool in self.tools:
            function = {
                name: value
                for name, value in tool.function
                if name in ("name", "description", "parameters") and value is not None
            }
            definitions.append({"type": "function", "function": function})
        return definitions

    @model_validator(mode="after")
    def _place_images(self) -> Self:
        for index, message in enumerate(self.messages):
            place_images(message.content, f"messages.{index}.content")
        return self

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
