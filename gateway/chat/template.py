"""Renders a conversation with the model's chat template, so that no part of it is dropped.

Many templates silently leave out tools, tool calls or system messages. To find out what a template
keeps, we render messages that hold labels such as @SYSTEM0@, and look for them in the result.
Whatever the template would lose is rewritten. `tool_use` does this for all that concerns tools.
"""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import jinja2
import orjson

from splitserve.errors import InvalidRequestError, SplitserveError, StartupError, first_line
from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.chat import content_parts, formats, message_rewrites
from splitserve.gateway.chat.control_tokens import ControlTokens, control_tokens_of, unmarked
from splitserve.gateway.chat.jinja import JinjaTemplate
from splitserve.gateway.chat.sources import NO_TEMPLATE, joined_source, read_template_file
from splitserve.gateway.chat.tool_format import Turn
from splitserve.gateway.chat.tool_use import ONE_CALL, find_tool_use
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.conversation import Conversation

# Rewrites and templates copy the messages' text, and cut it up.
_MEMORY_PER_BYTE = 6
_MEMORY_PER_TURN = 1000  # and for each call
# The variables with which templates turn thoughts off, each with a regex that finds its use.
_THINKING_SWITCHES = {"enable_thinking": "enable_thinking", "thinking": r"if (not )?thinking\b"}
_LABEL = re.compile(r"@[A-Z]+\d*@")
# Conversations in which a template shows the control tokens that it writes.
_ROLES = "system", "user", "assistant", "user"
_ROLE_PROBE = parse(Conversation, {"messages": [{"role": r, "content": "?"} for r in _ROLES]})


class _TemplateRefusalError(InvalidRequestError):
    """A chat template has raised an error for a conversation."""


class ChatTemplate:
    """A model's chat template, and what it is able to express."""

    def __init__(
        self,
        hf_tokenizer: Any,
        file: str | None = None,
        *,
        escape_special_tokens: bool = False,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """Load the template from `file` if one is given, or else from `hf_tokenizer`.

        `hf_tokenizer` is a transformers tokenizer, or None if the model has none. With
        `escape_special_tokens`, what it renders has the marks of `control_tokens`.
        """
        self._hf_tokenizer = hf_tokenizer
        sources = read_template_file(file) if file else _sources_of(hf_tokenizer)
        self._default_source = sources.get("default", "")
        self._tool_use_source = sources.get("tool_use", self._default_source)
        self.chat_format = formats.choose(
            joined_source(sources), tool_call_parser, reasoning_parser
        )
        self._use(ControlTokens())
        if file:
            self._check_usable(file)
        if escape_special_tokens and hf_tokenizer:
            self._escape(control_tokens_of(hf_tokenizer))

    @property
    def description(self) -> str:
        """A few words that name the chat format, or say that there is no template."""
        return str(self.chat_format) if self._default_source else NO_TEMPLATE

    @property
    def warning(self) -> str | None:
        """What the operator should know, if the template has tool calls that we cannot read."""
        advice = "Choose a format with --tool-call-parser"
        name = self.chat_format.tools.names[0]
        if self.chat_format.has_unknown_tools:
            return (
                "the chat template has a syntax for tools that is not known, so tools are described"
                f" to the model in the {name} format instead. {advice}"
            )
        if self._tool_use.writes_other_calls:
            return (
                f"the chat template writes tool calls in a syntax that the {name} parser cannot"
                f" read, so they may come back as text. {advice}"
            )
        return None

    def render(self, chat: Conversation, marks: Collection[str] = ()) -> str:
        """Return the prompt text for a conversation. `marks` stand for images besides its own."""
        if not self._default_source or not self._hf_tokenizer:
            raise InvalidRequestError(
                "this model has no chat template: send a prompt, or start with --chat-template",
                "messages",
            )
        with holding(_memory_to_render(chat), "its messages"):
            return self._render(chat, {*marks, *(image.mark for image in chat.images)})

    def probes(self) -> Iterator[str]:
        """Yield what the template makes of a few conversations that hold no control token."""
        for chat in (_ROLE_PROBE, ONE_CALL):
            with suppress(InvalidRequestError):
                yield self.render(chat)

    def _use(self, control_tokens: ControlTokens) -> None:
        """From now on, mark these tokens where the template or a rewrite writes them."""
        self.control_tokens = control_tokens
        self._compiled: dict[str, JinjaTemplate] = {}
        named_tokens = getattr(self._hf_tokenizer, "special_tokens_map", {})
        self._named_tokens = {name: control_tokens.mark(t) for name, t in named_tokens.items()}
        self._content_form: content_parts.ContentForm = "text"  # for the probes
        self._content_form = content_parts.find_form(lambda turns: self._try(turns, {}))
        self._tool_use = find_tool_use(self.chat_format, self._try, control_tokens.mark)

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

    def _render(self, chat: Conversation, marks: Collection[str]) -> str:
        turns = self._tool_use.turns(chat, self.control_tokens.mark)
        kwargs = self._template_kwargs(chat)
        alternating = message_rewrites.with_alternating_roles(turns)
        if len(alternating) < len(turns):
            with suppress(_TemplateRefusalError):
                return self._render_arranged(turns, kwargs, marks)
        return self._render_arranged(alternating, kwargs, marks)

    def _render_arranged(
        self, turns: list[Turn], kwargs: dict[str, Any], marks: Collection[str]
    ) -> str:
        """Render the first arrangement of the system messages that the template keeps."""
        # The last arrangement has no system message, so one of them always passes.
        arranged_turns = next(
            arrangement
            for arrangement in message_rewrites.system_arrangements(turns)
            if self._keeps_system_messages(arrangement, kwargs)
        )
        try:
            return self._apply(arranged_turns, kwargs, marks)
        except SplitserveError:
            raise
        except Exception as error:  # A template can raise anything.
            reason = unmarked(first_line(error)[:1000])
            message = f"the model's chat template refuses these messages: {reason}"
            raise _TemplateRefusalError(message, "messages") from error

    def _template_kwargs(self, chat: Conversation) -> dict[str, Any]:
        """Return the template's variables. Those that transformers keeps for itself are refused."""
        parameters = inspect.signature(self._hf_tokenizer.apply_chat_template).parameters
        reserved = {*parameters, "messages"}.intersection(chat.chat_template_kwargs)
        if reserved:
            raise invalid(f"chat_template_kwargs.{min(reserved)}", "this name is reserved")
        kwargs = {
            "tools": self._tool_use.tools(chat),
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        return kwargs | self._effort_kwargs(chat.reasoning_effort) | chat.chat_template_kwargs

    def _effort_kwargs(self, effort: str | None) -> dict[str, Any]:
        """Return the template variables that apply a `reasoning_effort`, if it has any."""
        if effort is None:
            return {}
        kwargs: dict[str, Any] = {}
        if "reasoning_effort" in self._default_source:
            kwargs["reasoning_effort"] = effort
        for name, usage in _THINKING_SWITCHES.items():
            if re.search(usage, self._default_source):
                return kwargs | {name: effort != "none"}
        return kwargs

    def _keeps_system_messages(self, turns: list[Turn], kwargs: dict[str, Any]) -> bool:
        """Return whether every system message would reach the model, without moving to the top.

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
            turn | {"content": labels.get(index, turn["content"] and "text")}
            for index, turn in enumerate(turns)
        ]
        first_user = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), len(turns))
        if first_user < len(turns):
            outline[first_user] |= {"content": "@USER@"}
        found = self._rendered_labels(outline, kwargs)
        later = {label for index, label in labels.items() if index > first_user}
        moved_up = later.intersection(takewhile("@USER@".__ne__, found))
        return not moved_up and set(labels.values()) <= set(found)

    def _rendered_labels(self, turns: list[Turn], kwargs: dict[str, Any]) -> list[str]:
        """Return the labels in the text for these turns, or none if the template refuses them."""
        labels = []
        for match in _LABEL.finditer(self._try(turns, kwargs)):
            checkpoint()
            labels.append(match[0])
        return labels

    def _try(self, turns: list[Turn], kwargs: dict[str, Any]) -> str:
        """Return the text for these turns, or "" if the template raises an error."""
        try:
            return self._apply(turns, kwargs)
        except SplitserveError:
            raise
        except Exception:
            return ""

    def _apply(self, turns: list[Turn], kwargs: dict[str, Any], marks: Collection[str] = ()) -> str:
        source = self._tool_use_source if kwargs.get("tools") else self._default_source
        if source not in self._compiled:
            self._compiled[source] = JinjaTemplate(source, self.control_tokens.mark_literal)
        in_form = partial(content_parts.in_form, form=self._content_form, marks=marks)
        return self._compiled[source].render(turns, self._named_tokens | kwargs, in_form)

    def _check_usable(self, file: str) -> None:
        """Raise `StartupError` unless the template in --chat-template renders a user message."""
        try:
            self._apply([{"role": "user", "content": "?"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {file}, line {error.lineno}: {error}") from error
        except Exception as error:
            message = f"--chat-template {file} cannot render a message: {first_line(error)}"
            raise StartupError(message) from error
        if "@USER@" not in self._rendered_labels([{"role": "user", "content": "@USER@"}], {}):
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


def _sources_of(hf_tokenizer: Any) -> dict[str, str]:
    """Return the Jinja source of each of a tokenizer's chat templates, by name."""
    template = getattr(hf_tokenizer, "chat_template", None) or ""
    return template if isinstance(template, dict) else {"default": template}
