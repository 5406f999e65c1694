"""Renders a conversation with the model's chat template, so that no part of it is dropped.

Many templates silently leave out tools, tool calls or system messages. To find out what a template
keeps, we render messages that hold labels such as @TOOL@, and look for the labels in the result.
Whatever the template would lose is rewritten as plain text.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import orjson

from splitserve.errors import InvalidRequestError, SplitserveError, StartupError, first_line
from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.chat import message_rewrites, tool_formats
from splitserve.gateway.chat.control_tokens import ControlTokens, control_tokens_of, unmarked
from splitserve.gateway.chat.jinja import JinjaTemplate
from splitserve.gateway.chat.message_rewrites import Turn
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.conversation import Conversation

# Rewrites and templates copy the messages' text, and cut it up.
_MEMORY_PER_BYTE = 6
_MEMORY_PER_TURN = 1000  # and for each call
_LABEL = re.compile(r"@[A-Z]+\d*@")
# A conversation with a label in a tool's definition, in a call and in a result.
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
# Conversations in which a template shows the control tokens that it writes.
_ROLES = "system", "user", "assistant", "user"
_ROLE_PROBE = parse(Conversation, {"messages": [{"role": r, "content": "?"} for r in _ROLES]})


class ChatTemplate:
    """A model's chat template, and what it is able to express."""

    def __init__(
        self, hf_tokenizer: Any, file: str | None = None, *, escape_special_tokens: bool = False
    ) -> None:
        """Load the template from `file` if one is given, or else from `hf_tokenizer`.

        `hf_tokenizer` is a transformers tokenizer, or None if the model has none. With
        `escape_special_tokens`, what it renders has the marks of `control_tokens`.
        """
        self._hf_tokenizer = hf_tokenizer
        sources = _read_sources(hf_tokenizer, file)
        self._default_source = sources.get("default", "")
        self._tool_use_source = sources.get("tool_use", self._default_source)
        self.supports_thinking = any(tag in self._default_source for tag in ("<think>", "</think>"))
        detected_format = tool_formats.detect(self._tool_use_source)
        self.tool_format = detected_format or tool_formats.HERMES
        self._use(ControlTokens())
        if file:
            self._check_usable(file)

        self._renders_tools = False
        self._renders_calls = False
        if detected_format:
            turns = message_rewrites.with_short_ids(message_rewrites.to_turns(_TOOL_PROBE.messages))
            kwargs = {"tools": _TOOL_PROBE.tool_definitions()}
            self._renders_tools = self._renders_labels(["@TOOL@"], turns[:1], kwargs)
            self._renders_calls = self._renders_labels(["@CALL@", "@RESULT@"], turns, kwargs)

        if escape_special_tokens and hf_tokenizer:
            self._escape(control_tokens_of(hf_tokenizer))

    def render(self, chat: Conversation) -> str:
        """Return the prompt text for a conversation."""
        if not self._default_source or not self._hf_tokenizer:
            raise InvalidRequestError(
                "this model has no chat template: send a prompt, or start with --chat-template",
                "messages",
            )
        with holding(_memory_to_render(chat), "its messages"):
            return self._render(chat)

    def probes(self) -> Iterator[str]:
        """Yield what the template makes of a few conversations that hold no control token."""
        for chat in (_ROLE_PROBE, _TOOL_PROBE):
            with suppress(InvalidRequestError):
                yield self.render(chat)

    def _use(self, control_tokens: ControlTokens) -> None:
        """From now on, mark these tokens where the template or a rewrite writes them."""
        self.control_tokens = control_tokens
        self._marked_format = self.tool_format.marked(control_tokens.mark)
        self._compiled: dict[str, JinjaTemplate] = {}
        named_tokens = getattr(self._hf_tokenizer, "special_tokens_map", {})
        self._named_tokens = {name: control_tokens.mark(t) for name, t in named_tokens.items()}

    def _escape(self, tokens: list[str]) -> None:
        """Start marking control tokens, and check that this changes nothing else."""
        expected = list(self.probes())
        self._use(ControlTokens(tokens))
        # Those that still come out without a mark are put together by the template.
        role_tokens = {
            token
            for text in self.probes()
            for plain, _ in self.control_tokens.split(text)
            for _, token in self.control_tokens.find_all(plain)
        }
        self._use(ControlTokens(tokens, role_tokens))
        if list(map(unmarked, self.probes())) != expected:
            raise StartupError(
                "--escape-special-tokens would change what this chat template writes"
            )

    def _render(self, chat: Conversation) -> str:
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
        except SplitserveError:
            raise
        except Exception as error:  # A template can raise anything.
            reason = unmarked(first_line(error)[:1000])
            message = f"the model's chat template refuses these messages: {reason}"
            raise InvalidRequestError(message, "messages") from error

    def _rewrite_tool_use(self, chat: Conversation) -> list[Turn]:
        """Return the turns, with their tools and calls in a form that the template takes."""
        turns = message_rewrites.with_results_in_order(message_rewrites.to_turns(chat.messages))
        if not self._renders_calls:
            turns = message_rewrites.with_calls_as_text(turns, self._marked_format)
        elif self.tool_format is tool_formats.LLAMA3:
            turns = message_rewrites.with_single_calls(turns)
        elif self.tool_format in (tool_formats.MISTRAL, tool_formats.MISTRAL_ARGS):
            turns = message_rewrites.with_short_ids(turns)
        if chat.tools and not self._renders_tools:
            tools = chat.tool_definitions()
            turns = message_rewrites.with_tools_described(turns, tools, self._marked_format)
        return turns

    def _template_kwargs(self, chat: Conversation) -> dict[str, Any]:
        """Return the template's variables. Those that transformers keeps for itself are refused."""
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
        labels = {
            index: f"@SYSTEM{index}@"
            for index, turn in enumerate(turns)
            if turn["role"] == "system"
        }
        if not labels:
            return True
        outline = [
            turn | {"content": labels.get(index, "text")} for index, turn in enumerate(turns)
        ]
        return self._renders_labels(list(labels.values()), outline, kwargs)

    def _renders_labels(self, labels: list[str], turns: list[Turn], kwargs: dict[str, Any]) -> bool:
        """Return whether these turns render without error, to text that has all of `labels`."""
        try:
            text = self._apply(turns, kwargs)
        except SplitserveError:
            raise
        except Exception:
            return False
        missing = set(labels)
        for match in _LABEL.finditer(text):
            checkpoint()
            missing.discard(match[0])
        return not missing

    def _apply(self, turns: list[Turn], kwargs: dict[str, Any]) -> str:
        source = self._tool_use_source if kwargs.get("tools") else self._default_source
        if source not in self._compiled:
            self._compiled[source] = JinjaTemplate(source, self.control_tokens.mark_literal)
        return self._compiled[source].render(turns, self._named_tokens | kwargs)

    def _check_usable(self, file: str) -> None:
        """Raise `StartupError` unless the template in --chat-template renders a user message."""
        try:
            self._apply([{"role": "user", "content": "?"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {file}, line {error.lineno}: {error}") from error
        except Exception as error:
            message = f"--chat-template {file} cannot render a message: {first_line(error)}"
            raise StartupError(message) from error
        if not self._renders_labels(["@USER@"], [{"role": "user", "content": "@USER@"}], {}):
            raise StartupError(f"--chat-template {file} is not a Jinja template of the messages")


def _memory_to_render(chat: Conversation) -> int:
    """Estimate the memory that rendering takes besides its result.

    This also refuses halves of surrogate pairs, which could pass for the marks of control tokens.
    """

    def size(value: object) -> int:
        checkpoint()
        try:
            return len(orjson.dumps(value, default=vars))
        except orjson.JSONEncodeError as error:
            raise invalid("messages", "has half of a surrogate pair") from error

    num_bytes = sum(map(size, [*chat.messages, *chat.tools, chat.chat_template_kwargs]))
    num_bytes += size(chat.reasoning_effort)
    num_turns = sum(1 + len(message.tool_calls) for message in chat.messages)
    return _MEMORY_PER_BYTE * num_bytes + _MEMORY_PER_TURN * num_turns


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
