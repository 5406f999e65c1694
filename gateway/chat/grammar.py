"""The one grammar for a reply: its thought, and then its tool calls or its constrained text."""

import json
import re

from splitserve.gateway.chat.output_parser import ReplyShape
from splitserve.gateway.schema.conversation import Conversation, Function
from splitserve.gateway.schema.options import Options, schema_part
from splitserve.request import Grammar, GrammarBackend, GrammarPart

_THOUGHTS = {"no": "", "maybe": '("<think>" thought "\\n\\n")?', "begun": 'thought "\\n\\n"'}
_THOUGHT_RULE = 'thought[lazy]: /(.|\\n)*/ "</think>"'
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def is_constrained(options: Options, chat: Conversation | None) -> bool:
    tools = chat.callable_tools.values() if chat else ()
    return bool(options.constraints or (chat and chat.must_call) or any(t.strict for t in tools))


def build_grammar(
    options: Options, chat: Conversation | None, shape: ReplyShape, backend: GrammarBackend
) -> Grammar:
    parts: list[GrammarPart] = []

    def refer_to(part: GrammarPart) -> str:
        parts.append(part)
        return f"@g{len(parts) - 1}"

    form, replies, rules = shape.tool_format, [], [_THOUGHT_RULE] * (shape.thinking != "no")
    if chat and (tools := chat.callable_tools):
        calls = (
            _sequence(form.before_arguments % tool.name)
            + f" {refer_to(_arguments(tool, index, enforced=chat.must_call))} "
            + _sequence(form.after_arguments)
            for index, tool in tools.items()
        )
        more = f"({_sequence(form.separator)} call)*" if shape.several_calls else ""
        rules += [f"calls: {_sequence(form.start)} call {more} {_sequence(form.end)}"]
        rules += [f"call: {' | '.join(calls)}"]
        replies.append(f"{_sequence(form.marker)} calls")
    if chat and chat.must_call:
        pass
    elif part := options.grammar_part():
        replies.append(refer_to(part))
    elif options.choices:
        texts = " | ".join(_sequence(choice) for choice in options.choices if choice)
        rules += [f"CHOICE: {texts}"] if texts else []  # One terminal, however many there are.
        replies.append('""' if not texts else "CHOICE?" if "" in options.choices else "CHOICE")
    elif form.marker:
        text = _without(form.marker)
        replies += [f"/{text}/", f"/{text}{re.escape(form.marker)}/ calls"]
    else:
        replies.append(r"/[^{<\[ \t\r\n](.|\n)*/")
    start = f"start: {_THOUGHTS[shape.thinking]} ({' | '.join(replies)})"
    return Grammar("\n".join([start, *rules]), tuple(parts), backend)


def _arguments(tool: Function, index: int, *, enforced: bool) -> GrammarPart:
    schema = {"type": "object", **tool.parameters} if tool.parameters else _NO_ARGUMENTS
    chosen = schema if enforced or tool.strict else {"type": "object"}
    return schema_part(chosen, f"tools.{index}.function.parameters")


def _sequence(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def _without(marker: str) -> str:
    """A regex for any text that lacks a marker, whose first character must not come again."""
    first, rest = re.escape(marker[0]), marker[1:]
    after_first = ""
    for character in map(re.escape, reversed(rest)):
        goes_on = f"|{character}{after_first}" if after_first else ""
        after_first = f"([^{first}{character}][^{first}]*{goes_on})?"
    return f"[^{first}]*({first}{after_first})*"
