"""Reasoning, text and tool calls are parsed the same, however the reply is cut into pieces."""

import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.gateway.chat.output_parser import OutputParser, ReplyShape
from splitserve.gateway.chat.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from splitserve.reply import ToolCall, join_calls

FORMATS = HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
TRICKY = '{"a": "}\\"</tool_call>\\\\", "b": [1, {"name": "g"}], "é": "🦊"}'


def shape(tool_format, **changes):
    return replace(
        ReplyShape(thinking="maybe", tool_names=("f", "fg"), tool_format=tool_format), **changes
    )


def read(pieces, shape):
    """Parse a reply, and return its reasoning, its text and its (name, arguments) pairs."""
    parser = OutputParser(shape, b"")
    for piece in pieces:
        parser.feed(piece, last=False)
    parser.feed("", last=True)
    parsed = parser.take()
    calls = [(call.name, call.arguments) for call in join_calls(parsed.calls)]
    return "".join(parsed.reasoning), "".join(parsed.text), calls


def read_at_every_split(text, shape):
    whole = read([text], shape)
    assert read(text, shape) == whole
    assert all(read([text[:cut], text[cut:]], shape) == whole for cut in range(len(text)))
    return whole


@pytest.mark.parametrize("tool_format", FORMATS)
def test_what_a_format_writes_is_read_back(tool_format):
    calls = [("fg", TRICKY), ("f", "{}")]
    text = f"<think>\nHm.\n</think>\n\n{tool_format.write(calls)}"
    assert read_at_every_split(text, shape(tool_format)) == ("Hm.", "", calls)
    assert read_at_every_split(text, shape(tool_format, several_calls=False)) == (
        "Hm.",
        "",
        calls[:1],
    )


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (HERMES, 'Wait.\n<tool_call>{"name":"f"}</tool_call>\nDone', "Wait.Done", [("f", "{}")]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "f"}', "", [("f", "{}")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a"}]', "", [("f", "{}")]),
        (MISTRAL_ARGS, "[TOOL_CALLS]f[CALL_ID]abc[ARGS]{}", "", [("f", "{}")]),
    ],
)
def test_calls_as_models_really_write_them(tool_format, text, content, calls):
    assert read_at_every_split(text, shape(tool_format)) == ("", content, calls)


@pytest.mark.parametrize("tool_format", FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        " a < b \n",
        "<thin",
        "x <think>y</think>",
        "a <tool_ca",
        'Use <tool_call>{"name": "unknown"}</tool_call> ',
        "[TOOL_CALLS] oops",
        '{"name": "Bob", "age": 5}',
        "<tool_call>{'name': 'f'}",
    ],
)
def test_what_is_not_a_call_stays_text(tool_format, text):
    assert read_at_every_split(text, shape(tool_format)) == ("", text, [])


def test_a_constrained_answer_that_names_a_tool_is_no_call():
    text = '{"name": "f", "ok": true}'
    assert read_at_every_split(text, shape(HERMES, calls_after_text=False)) == ("", text, [])


def test_reasoning_is_parsed_only_where_the_shape_allows_it():
    assert read_at_every_split("a\n</think>\n\n\nb", ReplyShape(thinking="begun")) == (
        "a",
        "\nb",
        [],
    )
    assert read_at_every_split("\n<think>a </thi", ReplyShape(thinking="maybe")) == (
        "a </thi",
        "",
        [],
    )
    assert read_at_every_split("<think>a</think>", ReplyShape(thinking="no")) == (
        "",
        "<think>a</think>",
        [],
    )


def test_arguments_stream_before_their_call_ends():
    parser = OutputParser(shape(HERMES), b"")
    parser.feed('<tool_call>\n{"name": "f", "arguments": {"a": "lo', last=False)
    assert [(call.name, call.arguments) for call in parser.take().calls] == [
        ("f", ""),
        ("", '{"a": "lo'),
    ]


PIECES = [*'{}[]":, \n\\f', '"name"', '"arguments"', '"f"', '{"name": "f", "arguments": ', "[ARGS]"]
PIECES += ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", "<|python_tag|>"]


@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from(FORMATS), st.booleans())
def test_how_any_text_is_cut_changes_nothing(pieces, tool_format, several):
    read_at_every_split("".join(pieces), shape(tool_format, several_calls=several))


def test_a_call_is_found_inside_what_only_began_like_one():
    false_start = '<tool_call>{"id":[' * 3
    call = '<tool_call>{"arguments": {"a": ["]", {}]}, "name": "f"}'
    expected = "", false_start, [("f", '{"a": ["]", {}]}')]
    assert read_at_every_split(false_start + call, shape(HERMES)) == expected


def assert_linear(work, size):
    """Check that eight times the size takes far less than 64 times the CPU time."""

    def cpu_seconds(size):
        started = time.thread_time()
        work(size)
        return time.thread_time() - started

    assert any(cpu_seconds(8 * size) < 24 * cpu_seconds(size) for _ in range(3))


# With this start, every attempt at a call is inside the same string, and at the same depth.
CONVERGING = '<tool_call>{"id":[\\"'
HARD_REPLIES = {
    "never closed": lambda size: ['<tool_call>{"id":['] * size,
    "closed late": lambda size: ['<tool_call>{"id":['] * size + ["]}"] * size,
    "held arguments": lambda size: ['<tool_call>{"arguments":['] * size + ["]}"] * size,
    "shared items": lambda size: [CONVERGING] * size + ['"'] + ['"a",[],'] * size,
    "shared keys": lambda size: [CONVERGING] * size + ['"]'] + [',"id":1'] * size,
    "shared space": lambda size: [CONVERGING] * size + ['"]'] + [" " * 20] * size,
    "whitespace": lambda size: [" " * 20] * (4 * size) + ["a"],
    "whitespace in reasoning": lambda size: ["<think>"] + ["\n " * 10] * (4 * size),
    "plain text": lambda size: ["words " * 100] * (4 * size),
}


@pytest.mark.parametrize("name", HARD_REPLIES)
def test_the_work_is_linear_in_the_reply(name):
    thinking = "maybe" if "reasoning" in name else "no"
    reply_shape = shape(HERMES, thinking=thinking)
    assert_linear(lambda size: read(HARD_REPLIES[name](size), reply_shape), size=200)


def test_joining_a_call_is_linear_in_its_pieces():
    piece = ToolCall(index=0, id="", name="", arguments="a" * 500)
    assert_linear(lambda size: join_calls([piece] * size), size=1000)
