"""A conversation to the model's text, with nothing dropped whatever the template knows."""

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

_PROBE = parse(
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
    def __init__(self, pretrained: Any, file: str | None = None) -> None:
        """`pretrained` is a tokenizer of transformers, or None."""
        self._pretrained = pretrained
        given = _read(file) if file else getattr(pretrained, "chat_template", None) or ""
        named: dict[str, str] = given if isinstance(given, dict) else {"default": given}
        self._plain = named.get("default", "")
        self._with_tools = named.get("tool_use", self._plain)
        self.thinks = "<think>" in self._plain or "</think>" in self._plain
        if file:
            self._check_syntax(file)
        known = tool_formats.detect(self._with_tools)
        self.tool_format = known or tool_formats.HERMES
        turns = message_rewrites.with_short_ids(message_rewrites.to_turns(_PROBE.messages))
        settings = {"tools": _PROBE.tool_definitions()}
        self._lists_tools = bool(known) and self._shows(["@TOOL@"], turns[:1], settings)
        self._writes_calls = bool(known) and self._shows(["@CALL@", "@RESULT@"], turns, settings)

    def render(self, chat: Conversation) -> str:
        if not self._plain or not self._pretrained:
            raise InvalidRequestError(
                "this model has no chat template: send a prompt, or start with --chat-template",
                "messages",
            )
        turns, settings = self._turns(chat), self._settings(chat)
        kept = next(
            t for t in message_rewrites.system_arrangements(turns) if self._keeps(t, settings)
        )
        try:
            return self._apply(kept, settings)
        except Exception as error:  # A template can raise anything.
            message = f"the model's chat template refuses these messages: {first_line(error)}"
            raise InvalidRequestError(message, "messages") from error

    def _turns(self, chat: Conversation) -> list[Turn]:
        turns = message_rewrites.with_results_in_order(message_rewrites.to_turns(chat.messages))
        form = self.tool_format
        if not self._writes_calls:
            turns = message_rewrites.with_calls_as_text(turns, form)
        elif form is tool_formats.LLAMA3:
            turns = message_rewrites.with_single_calls(turns)
        elif form is not tool_formats.HERMES:
            turns = message_rewrites.with_short_ids(turns)
        if chat.tools and not self._lists_tools:
            turns = message_rewrites.with_tools_described(turns, chat.tool_definitions(), form)
        return turns

    def _settings(self, chat: Conversation) -> dict[str, Any]:
        reserved = {*inspect.signature(self._pretrained.apply_chat_template).parameters, "messages"}
        for name in sorted(reserved.intersection(chat.chat_template_kwargs)):
            raise invalid(f"chat_template_kwargs.{name}", "this name is reserved")
        settings = {
            "tools": chat.tool_definitions() if chat.tools and self._lists_tools else None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        return settings | self._effort(chat.reasoning_effort) | chat.chat_template_kwargs

    def _effort(self, effort: str | None) -> dict[str, Any]:
        if effort is None or (effort == "none" and not self.thinks):
            return {}
        if "reasoning_effort" in self._plain:
            return {"reasoning_effort": effort}
        if effort == "none" and "enable_thinking" in self._plain:
            return {"enable_thinking": False}
        raise invalid("reasoning_effort", "this model's chat template has no such setting")

    def _keeps(self, turns: list[Turn], settings: dict[str, Any]) -> bool:
        """Whether every system message would reach the model. That can depend on the others."""
        marks = {i: f"@SYSTEM{i}@" for i, turn in enumerate(turns) if turn["role"] == "system"}
        outline = [turn | {"content": marks.get(i, "text")} for i, turn in enumerate(turns)]
        return not marks or self._shows(list(marks.values()), outline, settings)

    def _shows(self, marks: list[str], turns: list[Turn], settings: dict[str, Any]) -> bool:
        try:
            text = self._apply(turns, settings)
        except Exception:
            return False
        return set(marks) <= set(re.findall(r"@[A-Z]+\d*@", text))

    def _apply(self, turns: list[Turn], settings: dict[str, Any]) -> str:
        source = self._with_tools if settings.get("tools") else self._plain
        apply = self._pretrained.apply_chat_template
        return str(apply(turns, chat_template=source, tokenize=False, **settings))

    def _check_syntax(self, file: str) -> None:
        try:
            self._apply([{"role": "user", "content": "?"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {file}, line {error.lineno}: {error}") from error
        except Exception as error:
            message = f"--chat-template {file} cannot render a message: {first_line(error)}"
            raise StartupError(message) from error
        if not self._shows(["@USER@"], [{"role": "user", "content": "@USER@"}], {}):
            raise StartupError(f"--chat-template {file} is not a Jinja template of the messages")


def _read(file: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template {file}: {first_line(error)}") from error
