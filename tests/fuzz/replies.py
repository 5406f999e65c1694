"""Fuzzes the reply parser: it never raises, loses nothing, and ignores how the text is cut.

An input is a byte for the reply's shape, a byte for the size of the pieces, and the text.
"""

import json
from dataclasses import replace

from splitserve.gateway.chat.output_parser import OutputParser, ReplyShape
from splitserve.gateway.chat.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from splitserve.reply import join_calls

FORMATS = HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
WORDS = b"""<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] <|python_tag|>
    {"name":"f" "arguments": "parameters": "type": <tool_call>{"id":[ \\" "]""".split()
SEEDS = [
    bytes([number, 2]) + f"<think>a</think>{tool_format.write([('f', [1]), ('fé', {})])}".encode()
    for number, tool_format in enumerate(FORMATS)
]


def shape_from(bits):
    return ReplyShape(
        tool_format=FORMATS[bits & 3],
        thinking=("maybe", "no", "begun", "no")[bits >> 2 & 3],
        tool_names=() if bits & 16 else ("f", "fé"),
        several_calls=not bits & 32,
        calls_after_text=not bits & 64,
        only_calls=bool(bits & 128),
    )


def parse(text, shape, piece_size):
    """Return a reply's reasoning, its text, its calls, and whether the last call was cut off."""
    parser = OutputParser(shape, b"")
    for start in range(0, len(text), piece_size):
        parser.feed(text[start : start + piece_size], last=False)
    parser.feed("", last=True)
    parsed = parser.take()
    calls = [(call.name, call.arguments) for call in join_calls(parsed.calls)]
    return "".join(parsed.reasoning), "".join(parsed.text), calls, parser.call_is_truncated


def is_subsequence(part, whole):
    rest = iter(whole)
    return all(character in rest for character in part)


def check(data):
    if len(data) < 2:
        return
    shape = shape_from(data[0])
    piece_size = 1 + data[1] % 16
    reply = data[2:].decode(errors="replace")
    parsed = parse(reply, shape, piece_size)
    assert parsed == parse(reply, shape, len(reply) + 1)

    reasoning, text, calls, _ = parsed
    assert is_subsequence(reasoning + text, reply)
    assert all(name in shape.tool_names for name, _ in calls)
    if not calls and not shape.only_calls:
        has_reasoning = shape.thinking == "begun" or (
            shape.thinking == "maybe" and reply.lstrip(" \t\r\n").startswith("<think>")
        )
        if has_reasoning:
            untagged = reply.replace("</think>", "", 1)
            if shape.thinking == "maybe":
                untagged = untagged.replace("<think>", "", 1)
            assert "".join((reasoning + text).split()) == "".join(untagged.split())
        else:
            assert text == reply

    # Whatever a call's arguments hold comes back exactly.
    written = [("fé", json.dumps({reply: [reply]}, ensure_ascii=False)), ("f", "{}")]
    call_shape = replace(shape, thinking="no", tool_names=("f", "fé"), several_calls=True)
    read_back = parse(shape.tool_format.write(written), call_shape, 16 * piece_size)
    assert read_back == ("", "", written, False)
