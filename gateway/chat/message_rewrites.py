"""Rewrites a conversation for a template that has no place for a part of it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any, TypeAlias

from splitserve.gateway.chat.tool_formats import ToolFormat
from splitserve.gateway.schema.conversation import Message

Turn: TypeAlias = dict[str, Any]


def to_turns(messages: Sequence[Message]) -> list[Turn]:
    """Templates test for a key's presence, and most would drop a `developer` message."""
    turns = []
    for message in messages:
        turn = {name: value for name, value in message if value or name == "content"}
        turn["role"] = "system" if message.role == "developer" else message.role
        if message.tool_calls:
            turn["tool_calls"] = [
                {**dict(call), "function": dict(call.function)} for call in message.tool_calls
            ]
        turns.append(turn)
    return turns


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most formats show no ids, so a model pairs calls and results by their order alone."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        placed = [(places.get(turn.get("tool_call_id"), len(places)), turn) for turn in group]
        ordered += [turn for _, turn in sorted(placed, key=itemgetter(0))]
    return ordered


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", call_id)
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def shorten(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
        calls = [call | {"id": short(call["id"])} for call in turn.get("tool_calls", ())]
        return turn | {"tool_calls": calls} if calls else turn

    return list(map(shorten, turns))


def with_single_calls(turns: list[Turn]) -> list[Turn]:
    """Llama's templates take only one call in a message."""

    def split(turn: Turn) -> list[Turn]:
        return [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]

    return [each for turn in turns for each in split(turn)]


def with_calls_as_text(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    def write_calls(turn: Turn) -> Turn:
        if "tool_calls" not in turn:
            return turn
        functions = (call["function"] for call in turn["tool_calls"])
        calls = tool_format.write((each["name"], each["arguments"]) for each in functions)
        return {"role": "assistant", "content": f"{turn['content']}\n{calls}".lstrip()}

    result = "<tool_response>\n{}\n</tool_response>".format
    return _as_user(list(map(write_calls, turns)), "tool", result)


def with_tools_described(turns: list[Turn], tools: list[Any], form: ToolFormat) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
    text = (
        f"You can call these functions, each described in JSON:\n{listed}\n\n"
        f"To call one, reply in exactly this form:\n{example}"
    )
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


def system_arrangements(turns: list[Turn]) -> Iterator[list[Turn]]:
    """As they are, then with one system message at the start, then with none."""
    yield turns
    if leading := [each["content"] for each in takewhile(lambda t: t["role"] == "system", turns)]:
        rest = _as_user(turns[len(leading) :], "system", str)
        yield [{"role": "system", "content": "\n\n".join(leading)}, *rest]
    yield _as_user(turns, "system", str)


def _as_user(turns: list[Turn], role: str, wrap: Callable[[str], str]) -> list[Turn]:
    """Such a turn joins the user's turns beside it, as many templates want roles to alternate."""
    groups: list[list[Turn]] = []
    previous = ""
    for turn in turns:
        own = {"role": "user", "content": wrap(turn["content"])} if turn["role"] == role else turn
        if role in (previous, turn["role"]) and {previous, turn["role"]} <= {role, "user"}:
            groups[-1].append(own)
        else:
            groups.append([own])
        previous = turn["role"]
    return [each[0] | {"content": "\n\n".join(t["content"] for t in each)} for each in groups]
