"""The grammar of a whole reply, on both libraries, against the parser that reads it."""

import pytest

from splitserve.gateway.api.openai.requests import ChatBody
from splitserve.gateway.chat.grammar import build_grammar
from splitserve.gateway.chat.output_parser import OutputParser, ReplyShape
from splitserve.gateway.chat.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from splitserve.gateway.schema.base import parse
from splitserve.reply import join_calls
from tests.support.templates import CLOCK, WEATHER

# Calls, as a name and arguments.
GOOD = "get_weather", {"city": "Rome", "celsius": True}
BAD = "get_weather", {"city": "Oslo"}
TIME = "get_time", {}
every_format = pytest.mark.parametrize("tool_format", [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS])


@pytest.fixture(params=["xgrammar", "llguidance"])
def grammar(request, build):
    def grammar(tool_format=HERMES, thinking="no", **fields):
        body = parse(ChatBody, {"messages": [{"role": "user", "content": ""}], **fields})
        names = tuple(tool.name for tool in body.callable_tools.values())
        shape = ReplyShape(
            thinking=thinking,
            tool_names=names,
            tool_format=tool_format,
            several_calls=body.may_call_several,
        )
        _, compiled = build(build_grammar(body, body, shape=shape, backend=request.param))
        return compiled, shape

    return grammar


@every_format
def test_a_required_call(grammar, masks, tool_format):
    compiled, shape = grammar(tool_format, tools=[WEATHER, CLOCK], tool_choice="required")
    assert masks.allows(compiled, tool_format.write([GOOD, TIME]))
    assert not any(masks.allows(compiled, text) for text in ("", "No.", tool_format.write([BAD])))
    for text in masks.walks(compiled, 6):
        parser = OutputParser(shape, b"")
        parser.feed(text, last=True)
        parsed = parser.take()
        assert not parsed.text
        calls = [(call.name, call.arguments) for call in join_calls(parsed.calls)]
        assert tool_format.write(calls) == text


@every_format
def test_a_named_call(grammar, masks, tool_format):
    compiled, _ = grammar(tool_format, tools=[WEATHER, CLOCK], tool_choice=CLOCK)
    allowed = [
        masks.allows(compiled, tool_format.write(calls)) for calls in ([TIME], [GOOD], [TIME] * 2)
    ]
    assert allowed == [True, False, False]


@every_format
def test_a_strict_tool_leaves_the_choice_to_the_model(grammar, masks, tool_format):
    compiled, _ = grammar(tool_format, tools=[{"function": WEATHER["function"] | {"strict": True}}])
    lead = "Let me see: a<b, [T.\n" if tool_format.marker else ""
    assert masks.allows(compiled, "It is <t [TOOL warm.\n")
    assert masks.allows(compiled, tool_format.write([GOOD]))
    assert masks.allows(compiled, lead + tool_format.write([GOOD]))
    assert not masks.allows(compiled, lead + tool_format.write([BAD]))


def test_tools_beside_a_response_format(grammar, masks):
    compiled, _ = grammar(tools=[CLOCK], response_format={"type": "json_object"})
    texts = HERMES.write([TIME]), '{"a": 1}', "Hello"
    assert [masks.allows(compiled, text) for text in texts] == [True, True, False]


def test_a_grammar_starts_after_the_thought(grammar, masks):
    thought = "a < b\n</think>\n\n"
    texts = "yes", f"<think>{thought}yes", f"{thought}yes", f"<think>{thought}so {thought}yes"
    allowed_by_thinking = {
        "no": [True, False, False, False],
        "maybe": [True, True, False, False],
        "begun": [False, True, True, False],
    }
    for thinking, allowed in allowed_by_thinking.items():
        compiled, _ = grammar(thinking=thinking, choices=["yes", "no"])
        assert [masks.allows(compiled, text) for text in texts] == allowed


@pytest.mark.parametrize("choices", [["a", "ab", 'q"\\/\n', "🦊", "\x7f\t"], ["", "a"], [""]])
def test_choices_are_literal(grammar, masks, choices):
    compiled, _ = grammar(choices=choices)
    assert set(masks.walks(compiled, 150)) == set(choices)
