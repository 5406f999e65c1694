"""The body of a request to Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from splitserve.gateway.api.http.body import Json
from splitserve.gateway.schema.base import Document, StrictModel, invalid, note_ignored, parse
from splitserve.gateway.schema.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from splitserve.gateway.schema.generation_fields import Unsupported
from splitserve.gateway.schema.images import ImageSource, images_in, join_parts, with_images
from splitserve.gateway.schema.options import SingleChoiceOptions

# Claude Code begins its system prompt with this. It varies, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _text_as_blocks(content: object) -> object:
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") == "document":
            raise ValueError("has a block of type document, but input is text and images")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ImageFile(StrictModel):
    """An image, in base64 or by its URL. Its content tells its type."""

    type: Literal["base64", "url"]
    data: str = Field(validation_alias=AliasChoices("data", "url"))


class ResultBlock(StrictModel):
    """A block of a system prompt or of a tool's result."""

    type: Literal["text", "tool_reference", "image"]
    source: ImageFile | None = None
    text: str = Field("", validation_alias=AliasChoices("text", "tool_name"))


_ResultBlocks = Annotated[
    list[ResultBlock],
    Field(fail_fast=True),
    BeforeValidator(_text_as_blocks, json_schema_input_type=str | list[ResultBlock]),
]


class ContentBlock(StrictModel):
    """A block of a message: text, an image, a thought, a tool call or a tool's result."""

    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    source: ImageFile | None = None
    text: str = Field("", validation_alias=AliasChoices("text", "thinking"))
    id: str = Field("", validation_alias=AliasChoices("id", "tool_use_id"))
    name: str = ""
    input: Document = Field({})
    content: _ResultBlocks = Field([])
    is_error: bool = False


class AnthropicMessage(StrictModel):
    """One turn. A system message keeps its place, so that the prefix before it stays cached."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock],
        Field(fail_fast=True),
        BeforeValidator(_text_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def chat_messages(self, path: str) -> list[Json]:
        """Return the chat messages that this stands for. Each tool result is one."""
        if self.role == "assistant":
            texts = [block.text for block in self._blocks("text")]
            message: Json = {"role": self.role, "content": "".join(texts) or None}
            message["reasoning_content"] = "".join(block.text for block in self._blocks("thinking"))
            message["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
                for call in self._blocks("tool_use")
            ]
            return [message]
        messages = []
        for index, result in enumerate(self.content):
            if result.type == "tool_result":
                content = _joined(result.content, f"{path}.content.{index}.content")
                if result.is_error:
                    content = with_images(f"Error: {content}", images_in(content))
                messages.append({"role": "tool", "tool_call_id": result.id, "content": content})
        if self._blocks("text") or self._blocks("image") or not messages:
            content = _joined(self.content, f"{path}.content")
            messages.append({"role": self.role, "content": content})
        return messages

    def _blocks(self, block_type: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == block_type]

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for misplaced in ("tool_result", "image") if self.role == "assistant" else ("tool_use",):
            if self._blocks(misplaced):
                raise ValueError(f"a block of type {misplaced} cannot have the role {self.role}")
        return self


class AnthropicTool(StrictModel):
    """A tool that is offered to the model. One of another `type` is hosted, and is left out."""

    unsupported_fields = {
        **dict.fromkeys(("parameters", "inputSchema"), Unsupported(advice="use input_schema")),
        "function": Unsupported(advice="put name and input_schema in the tool itself"),
    }

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Document | None = None
    strict: bool = False


class AnthropicToolChoice(StrictModel):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(StrictModel):
    """Whether the model thinks before it answers, and for how many tokens at most."""

    type: str = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(StrictModel):
    """The JSON schema that the reply must match."""

    type: Literal["json_schema"]
    document: Document = Field(alias="schema")


class OutputConfig(StrictModel):
    """How hard the model thinks, and the form of its reply."""

    effort: str = "medium"
    format: OutputFormat | None = None


class MessagesBody(SingleChoiceOptions):
    """A request for the assistant's next message. `max_tokens` is cut to what the context has."""

    clamps_max_tokens: ClassVar[bool] = True

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _ResultBlocks = Field([])
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Document = Field({})
    stream: bool = False

    def conversation(self) -> Conversation:
        """Return the prompt. A last message of the assistant's is continued."""
        system = [block for block in self.system if not block.text.startswith(_BILLING_HEADER)]
        messages = [{"role": "system", "content": _joined(system, "system")}] if system else []
        for index, message in enumerate(self.messages):
            messages += message.chat_messages(f"messages.{index}")
        choice = self.tool_choice
        switches = map(self.chat_template_kwargs.get, ("enable_thinking", "thinking"))
        thinks = self.thinking.type != "disabled" or any(switches)
        fields = {
            "messages": messages,
            "tools": self._functions(),
            "tool_choice": _TOOL_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "thinking_budget": self.thinking.budget_tokens,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": _is_prefill(messages[-1]),
        }
        return parse(Conversation, fields)

    def _functions(self) -> list[Json]:
        functions = []
        for tool in self.tools:
            if tool.type != "custom" and tool.input_schema is None:
                note_ignored("hosted tool", tool.type)
                continue
            function: Json = {"name": tool.name, "description": tool.description}
            function |= {"parameters": tool.input_schema, "strict": tool.strict}
            functions.append({"function": function})
        return functions

    @model_validator(mode="after")
    def _apply_format(self) -> Self:
        if output_format := self.output_config.format or self.output_format:
            if self.constraint_fields:
                raise invalid(
                    "output_config", f"cannot be combined with {self.constraint_fields[0]}"
                )
            self.json_schema = output_format.document
        return self


def _joined(blocks: Sequence[ResultBlock | ContentBlock], path: str) -> str:
    """Return the texts and the images among the blocks that a request has at `path`."""
    parts: list[str | ImageSource] = []
    for index, block in enumerate(blocks):
        if block.type == "image":
            if not block.source:
                raise invalid(f"{path}.{index}.source", "an image needs one")
            header = "data:;base64," if block.source.type == "base64" else ""
            parts.append(ImageSource(header + block.source.data, f"{path}.{index}"))
        elif block.type in ("text", "tool_reference"):
            parts.append(block.text)
    return join_parts(parts)


def _is_prefill(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message["content"]) and not message["tool_calls"]
