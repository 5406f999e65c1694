"""The grammar of a whole reply, on both libraries, against the parser that reads it."""

import pytest

from splitserve.gateway.api.openai.requests import ChatBody
from splitserve.gateway.chat.grammar import build_grammar
from splitserve.gateway.chat.output_parser import OutputParser, ReplyShape
from splitserve.gateway.chat.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from splitserve.gateway.schema.base import parse
from splitserve.reply import join_calls
from tests.support.templates import CLOCK, WEATHER

GOOD, BAD = ("get_weather", {"city": "Rome", "celsius": True}), ("get_weather", {"city": "Oslo"})
TIME = "get_time", {}
every_format = pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS])


@pytest.fixture(params=["xgrammar", "llguidance"])
def grammar(request, build):
    def grammar(form=HERMES, thinking="no", **fields):
        body = parse(ChatBody, {"messages": [{"role": "user", "content": ""}], **fields})
        names = tuple(tool.name for tool in body.callable_tools.values())
        shape = ReplyShape(thinking, names, form, body.may_call_several)
        return build(build_grammar(body, body, shape, request.param))[1], shape

    return grammar


@every_format
def test_a_required_call(grammar, masks, form):
    compiled, shape = grammar(form, tools=[WEATHER, CLOCK], tool_choice="required")
    assert masks.allows(compiled, form.write([GOOD, TIME]))
    assert not any(masks.allows(compiled, text) for text in ("", "No.", form.write([BAD])))
    for text in masks.walks(compiled, 6):
        parser = OutputParser(shape, b"")
        parser.feed(text, last=True)
        new = parser.take()
        assert not new.text
        assert form.write((c.name, c.arguments) for c in join_calls(new.calls)) == text


@every_format
def test_a_named_call(grammar, masks, form):
    compiled, _ = grammar(form, tools=[WEATHER, CLOCK], tool_choice=CLOCK)
    allowed = [masks.allows(compiled, form.write(calls)) for calls in ([TIME], [GOOD], [TIME] * 2)]
    assert allowed == [True, False, False]


@every_format
def test_a_strict_tool_leaves_the_choice_to_the_model(grammar, masks, form):
    compiled, _ = grammar(form, tools=[{"function": WEATHER["function"] | {"strict": True}}])
    lead = "Let me see: a<b, [T.\n" if form.marker else ""
    assert masks.allows(compiled, "It is <t [TOOL warm.\n")
    assert masks.allows(compiled, form.write([GOOD]))
    assert masks.allows(compiled, lead + form.write([GOOD]))
    assert not masks.allows(compiled, lead + form.write([BAD]))


def test_tools_beside_a_response_format(grammar, masks):
    compiled, _ = grammar(tools=[CLOCK], response_format={"type": "json_object"})
    texts = HERMES.write([TIME]), '{"a": 1}', "Hello"
    assert [masks.allows(compiled, text) for text in texts] == [True, True, False]


def test_a_grammar_starts_after_the_thought(grammar, masks):
    thought = "a < b\n</think>\n\n"
    texts = "yes", f"<think>{thought}yes", f"{thought}yes", f"<think>{thought}so {thought}yes"
    for thinking, expected in {"no": "1000", "maybe": "1100", "begun": "0110"}.items():
        compiled, _ = grammar(thinking=thinking, choices=["yes", "no"])
        assert "".join(str(int(masks.allows(compiled, text))) for text in texts) == expected


@pytest.mark.parametrize("choices", [["a", "ab", 'q"\\/\n', "🦊", "\x7f\t"], ["", "a"], [""]])
def test_choices_are_literal(grammar, masks, choices):
    assert set(masks.walks(grammar(choices=choices)[0], 150)) == set(choices)
