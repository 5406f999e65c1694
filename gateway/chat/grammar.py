"""Builds the single grammar that constrains a whole reply.

It allows the reply's reasoning, and then its tool calls or its constrained text. Its rules are in
Lark's syntax. Each JSON schema, regex or EBNF grammar stays a separate `GrammarPart`, and the rules
refer to those parts as `@g0`, `@g1` and so on.
"""

import json
import re
import sys
from dataclasses import replace
from typing import Any

from splitserve.gateway.budget import charge
from splitserve.gateway.chat.output_parser import ReplyShape
from splitserve.gateway.schema.conversation import Conversation, Function
from splitserve.gateway.schema.options import Options, schema_part
from splitserve.request import Grammar, GrammarBackend, GrammarPart

# What comes before the answer, for each value of `ReplyShape.thinking`.
_REASONING = {"no": "", "maybe": '("<think>" thought "\\n\\n")?', "begun": 'thought "\\n\\n"'}
_THOUGHT_RULE = 'thought[lazy]: /(.|\\n)*/ "</think>"'
# Free text, for a tool format that has no marker. Its first character must not begin a tool call.
_TEXT_THAT_IS_NO_CALL = r"/[^{<\[ \t\r\n](.|\n)*/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MEMORY_PER_PART = 250


def needs_grammar(options: Options, chat: Conversation | None) -> bool:
    """Return whether a request asks for structured output, a required call or a strict tool."""
    if options.constraint_fields:
        return True
    if chat is None:
        return False
    return chat.must_call or any(tool.strict for tool in chat.callable_tools.values())


class SharedGrammars:
    """The grammars of one request. Its prompts share them, and each is charged once."""

    def __init__(self, backend: GrammarBackend) -> None:
        self._backend = backend
        self._grammars: dict[tuple[object, ...], Grammar] = {}
        self._sources: dict[str, str] = {}

    def get(self, options: Options, chat: Conversation | None, shape: ReplyShape) -> Grammar:
        """Return what `build_grammar` would. The options and the chat must outlive this object."""
        # Prompts that share a constraint have the same object, which is too large to compare.
        constraints = [(name, id(getattr(options, name))) for name in options.constraint_fields]
        key = shape, id(chat) if shape.tool_names else None, *constraints
        if key not in self._grammars:
            grammar = build_grammar(options, chat, shape=shape, backend=self._backend)
            parts = [replace(part, source=self._share(part.source)) for part in grammar.parts]
            charge(_MEMORY_PER_PART * len(parts), "its grammars")
            rules = self._share(grammar.rules)
            self._grammars[key] = replace(grammar, rules=rules, parts=tuple(parts))
        return self._grammars[key]

    def _share(self, source: str) -> str:
        if source not in self._sources:
            charge(sys.getsizeof(source), "its grammars")
        return self._sources.setdefault(source, source)


def build_grammar(
    options: Options, chat: Conversation | None, *, shape: ReplyShape, backend: GrammarBackend
) -> Grammar:
    """Return the grammar of a reply, for a request that `needs_grammar`."""
    builder = _GrammarBuilder(shape)
    if chat and chat.callable_tools:
        builder.allow_calls(chat.callable_tools, required=chat.must_call)
    if not (chat and chat.must_call):
        builder.allow_text(options)
    return builder.build(backend)


class _GrammarBuilder:
    """Collects the forms that a reply may take after its reasoning, and builds their grammar."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._alternatives: list[str] = []
        self._rules = [] if shape.thinking == "no" else [_THOUGHT_RULE]
        self._parts: list[GrammarPart] = []

    def allow_calls(self, tools: dict[int, Function], *, required: bool) -> None:
        """Let the answer be calls of these tools, which are keyed by their index in the request."""
        tool_format = self._shape.tool_format
        calls = []
        for index, tool in tools.items():
            before = _literal(tool_format.before_arguments % tool.name)
            arguments = self._add_part(_arguments_part(tool, index, required=required))
            after = _literal(tool_format.after_arguments)
            calls.append(f"{before} {arguments} {after}")
        start = _literal(tool_format.start)
        more = f"({_literal(tool_format.separator)} call)*" if self._shape.several_calls else ""
        end = _literal(tool_format.end)
        self._rules.append(f"calls: {start} call {more} {end}")
        self._rules.append(f"call: {' | '.join(calls)}")
        self._alternatives.append(f"{_literal(tool_format.marker)} calls")

    def allow_text(self, options: Options) -> None:
        """Let the answer be the structured output that the options ask for, or else free text."""
        marker = self._shape.tool_format.marker
        if grammar_part := options.grammar_part():
            self._alternatives.append(self._add_part(grammar_part))
        elif options.choices:
            self._allow_choices(options.choices)
        elif marker:  # The text is free up to a marker, and only calls may follow that.
            text = _regex_without(marker)
            self._alternatives.append(f"/{text}/")
            self._alternatives.append(f"/{text}{re.escape(marker)}/ calls")
        else:
            self._alternatives.append(_TEXT_THAT_IS_NO_CALL)

    def build(self, backend: GrammarBackend) -> Grammar:
        """Return the grammar that allows the reasoning, and then any one of the alternatives."""
        start = f"start: {_REASONING[self._shape.thinking]} ({' | '.join(self._alternatives)})"
        rules = "\n".join([start, *self._rules])
        return Grammar(rules=rules, parts=tuple(self._parts), backend=backend)

    def _allow_choices(self, choices: list[str]) -> None:
        literals = " | ".join(_literal(choice) for choice in choices if choice)
        if not literals:
            self._alternatives.append('""')
            return
        self._rules.append(f"CHOICE: {literals}")  # One terminal, however many there are.
        self._alternatives.append("CHOICE?" if "" in choices else "CHOICE")

    def _add_part(self, grammar_part: GrammarPart) -> str:
        """Add a part, and return the name by which a rule refers to it."""
        self._parts.append(grammar_part)
        return f"@g{len(self._parts) - 1}"


def _arguments_part(tool: Function, index: int, *, required: bool) -> GrammarPart:
    """Return the JSON schema that a tool call's arguments must match, as a grammar part.

    The tool's own schema applies only if a call is required or the tool is strict. Otherwise any
    JSON object is allowed.
    """
    schema: dict[str, Any]
    if not required and not tool.strict:
        schema = {"type": "object"}
    elif tool.parameters:
        schema = {"type": "object", **tool.parameters}
    else:
        schema = _NO_ARGUMENTS
    return schema_part(schema, f"tools.{index}.function.parameters")


def _literal(text: str) -> str:
    """Quote text as a Lark string literal. For empty text, return "" and not a pair of quotes."""
    if not text:
        return ""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex_without(marker: str) -> str:
    """Return a regex for any text that does not contain the marker.

    The marker's first character must not occur in the rest of it.
    """
    first = re.escape(marker[0])
    # This matches what may follow that character: a part of the marker that then stops or differs.
    after_first = ""
    for character in map(re.escape, reversed(marker[1:])):
        differs = f"[^{first}{character}][^{first}]*"
        continues = f"|{character}{after_first}" if after_first else ""
        after_first = f"({differs}{continues})?"
    return f"[^{first}]*({first}{after_first})*"
