"""Renders a conversation with the model's chat template, so that no part of it is dropped.

Many templates silently leave out tools, tool calls or system messages. To find out what a template
keeps, we render messages that hold marks such as @TOOL@, and look for the marks in the result.
Whatever the template would lose is rewritten as plain text.
"""

import inspect
import re
from pathlib import Path
from typing import Any

import jinja2

from splitserve.errors import InvalidRequestError, StartupError, first_line
from splitserve.gateway.chat import message_rewrites, tool_formats
from splitserve.gateway.chat.message_rewrites import Turn
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.conversation import Conversation

_MARK = re.compile(r"@[A-Z]+\d*@")
# A conversation with a mark in a tool's definition, in a call and in a result.
_TOOL_PROBE = parse(
    Conversation,
    {
        "tools": [
            {
                "function": {
                    "name": "f",
                    "description": "@TOOL@",
                    "parameters": {"type": "object", "properties": {}},
                }
            }
        ],
        "messages": [
            {"role": "user", "content": "?"},
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "f", "arguments": {"a": "@CALL@"}}}],
            },
            {"role": "tool", "content": "@RESULT@"},
        ],
    },
)


class ChatTemplate:
    """A model's chat template, and what it is able to express."""

    def __init__(self, hf_tokenizer: Any, file: str | None = None) -> None:
        """Load the template from `file` if one is given, or else from `hf_tokenizer`.

        `hf_tokenizer` is a transformers tokenizer, or None if the model has none.
        """
        self._hf_tokenizer = hf_tokenizer
        sources = _read_sources(hf_tokenizer, file)
        self._default_source = sources.get("default", "")
        self._tool_use_source = sources.get("tool_use", self._default_source)
        self.supports_thinking = any(tag in self._default_source for tag in ("<think>", "</think>"))
        if file:
            self._check_usable(file)

        detected_format = tool_formats.detect(self._tool_use_source)
        self.tool_format = detected_format or tool_formats.HERMES
        self._renders_tools = False
        self._renders_calls = False
        if detected_format:
            turns = message_rewrites.with_short_ids(message_rewrites.to_turns(_TOOL_PROBE.messages))
            kwargs = {"tools": _TOOL_PROBE.tool_definitions()}
            self._renders_tools = self._renders_marks(["@TOOL@"], turns[:1], kwargs)
            self._renders_calls = self._renders_marks(["@CALL@", "@RESULT@"], turns, kwargs)

    def render(self, chat: Conversation) -> str:
        """Return the prompt text for a conversation."""
        if not self._default_source or not self._hf_tokenizer:
            raise InvalidRequestError(
                "this model has no chat template: send a prompt, or start with --chat-template",
                "messages",
            )
        turns = self._rewrite_tool_use(chat)
        kwargs = self._template_kwargs(chat)
        # The last arrangement has no system message, so one of them always passes.
        arranged_turns = next(
            arrangement
            for arrangement in message_rewrites.system_arrangements(turns)
            if self._keeps_system_messages(arrangement, kwargs)
        )
        try:
            return self._apply(arranged_turns, kwargs)
        except Exception as error:  # A template can raise anything.
            message = f"the model's chat template refuses these messages: {first_line(error)}"
            raise InvalidRequestError(message, "messages") from error

    def _rewrite_tool_use(self, chat: Conversation) -> list[Turn]:
        """Return the turns, with their tools and calls in a form that the template takes."""
        turns = message_rewrites.with_results_in_order(message_rewrites.to_turns(chat.messages))
        if not self._renders_calls:
            turns = message_rewrites.with_calls_as_text(turns, self.tool_format)
        elif self.tool_format is tool_formats.LLAMA3:
            turns = message_rewrites.with_single_calls(turns)
        elif self.tool_format in (tool_formats.MISTRAL, tool_formats.MISTRAL_ARGS):
            turns = message_rewrites.with_short_ids(turns)
        if chat.tools and not self._renders_tools:
            tools = chat.tool_definitions()
            turns = message_rewrites.with_tools_described(turns, tools, self.tool_format)
        return turns

    def _template_kwargs(self, chat: Conversation) -> dict[str, Any]:
        """Return the keyword arguments for transformers' `apply_chat_template`."""
        parameters = inspect.signature(self._hf_tokenizer.apply_chat_template).parameters
        reserved = {*parameters, "messages"}.intersection(chat.chat_template_kwargs)
        if reserved:
            raise invalid(f"chat_template_kwargs.{min(reserved)}", "this name is reserved")
        kwargs = {
            "tools": chat.tool_definitions() if chat.tools and self._renders_tools else None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        return kwargs | self._effort_kwargs(chat.reasoning_effort) | chat.chat_template_kwargs

    def _effort_kwargs(self, effort: str | None) -> dict[str, Any]:
        """Return the template variables that apply a `reasoning_effort`.

        Refuse the request if the template has no variable for it.
        """
        if effort is None or (effort == "none" and not self.supports_thinking):
            return {}
        if "reasoning_effort" in self._default_source:
            return {"reasoning_effort": effort}
        if effort == "none" and "enable_thinking" in self._default_source:
            return {"enable_thinking": False}
        raise invalid("reasoning_effort", "this model's chat template has no such setting")

    def _keeps_system_messages(self, turns: list[Turn], kwargs: dict[str, Any]) -> bool:
        """Return whether every system message would reach the model.

        That can depend on the other messages, so this renders the same conversation with short
        placeholders for its contents.
        """
        marks = {
            index: f"@SYSTEM{index}@"
            for index, turn in enumerate(turns)
            if turn["role"] == "system"
        }
        if not marks:
            return True
        outline = [turn | {"content": marks.get(index, "text")} for index, turn in enumerate(turns)]
        return self._renders_marks(list(marks.values()), outline, kwargs)

    def _renders_marks(self, marks: list[str], turns: list[Turn], kwargs: dict[str, Any]) -> bool:
        """Return whether these turns render without error, to text that has all of `marks`."""
        try:
            text = self._apply(turns, kwargs)
        except Exception:
            return False
        return set(marks) <= set(_MARK.findall(text))

    def _apply(self, turns: list[Turn], kwargs: dict[str, Any]) -> str:
        source = self._tool_use_source if kwargs.get("tools") else self._default_source
        text = self._hf_tokenizer.apply_chat_template(
            turns, chat_template=source, tokenize=False, **kwargs
        )
        return str(text)

    def _check_usable(self, file: str) -> None:
        """Raise `StartupError` unless the template in --chat-template renders a user message."""
        try:
            self._apply([{"role": "user", "content": "?"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {file}, line {error.lineno}: {error}") from error
        except Exception as error:
            message = f"--chat-template {file} cannot render a message: {first_line(error)}"
            raise StartupError(message) from error
        if not self._renders_marks(["@USER@"], [{"role": "user", "content": "@USER@"}], {}):
            raise StartupError(f"--chat-template {file} is not a Jinja template of the messages")


def _read_sources(hf_tokenizer: Any, file: str | None) -> dict[str, str]:
    """Return the Jinja source of each chat template, by name.

    The usual one is named "default". A tokenizer may have a second one, named "tool_use".
    """
    if file:
        return {"default": _read_file(file)}
    template = getattr(hf_tokenizer, "chat_template", None) or ""
    return template if isinstance(template, dict) else {"default": template}


def _read_file(file: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template {file}: {first_line(error)}") from error
