"""Rewrites a conversation for a chat template that cannot express some part of it.

`template.ChatTemplate` decides which rewrites a model needs. Each returns a new list of turns.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from splitserve.gateway.budget import checkpoint
from splitserve.gateway.chat.tool_formats import ToolFormat
from splitserve.gateway.schema.conversation import Message

Turn: TypeAlias = dict[str, Any]  # a message, as the dict that a chat template reads


def to_turns(messages: Sequence[Message]) -> list[Turn]:
    """Convert messages to the dicts that a chat template reads."""
    turns = []
    for message in messages:
        checkpoint()
        # Templates test whether a key is present, so empty fields are left out.
        turn = {name: value for name, value in message if value or name == "content"}
        if message.role == "developer":  # Most templates would drop it.
            turn["role"] = "system"
        if message.tool_calls:
            turn["tool_calls"] = [
                {**dict(call), "function": dict(call.function)} for call in message.tool_calls
            ]
        turns.append(turn)
    return turns


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Sort consecutive tool results into the order of the calls that they answer.

    Most formats show no ids, so a model pairs calls and results by their order alone.
    """
    ordered: list[Turn] = []
    for is_results, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_results and ordered:
            ordered += _sort_results(list(run), ordered[-1].get("tool_calls", ()))
        else:
            ordered += run
    return ordered


def _sort_results(results: list[Turn], calls: Sequence[dict[str, Any]]) -> list[Turn]:
    """Sort results by the position of their calls. Those that answer no call come last."""
    positions = {call["id"]: position for position, call in enumerate(calls)}
    return sorted(results, key=lambda turn: positions.get(turn.get("tool_call_id"), len(positions)))


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Give each call and result an id of nine letters and digits, as Mistral's templates demand."""
    rewritten = []
    for turn in turns:
        checkpoint()
        if turn["role"] == "tool":
            rewritten.append(turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))})
        elif turn.get("tool_calls"):
            calls = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
            rewritten.append(turn | {"tool_calls": calls})
        else:
            rewritten.append(turn)
    return rewritten


def _short_id(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def with_single_calls(turns: list[Turn]) -> list[Turn]:
    """Give each tool call a message of its own, as Llama's templates demand."""
    rewritten = []
    for turn in turns:
        checkpoint()
        if turn.get("tool_calls"):
            rewritten += [turn | {"tool_calls": [call]} for call in turn["tool_calls"]]
        else:
            rewritten.append(turn)
    return rewritten


def with_calls_as_text(turns: list[Turn], tool_format: ToolFormat) -> list[Turn]:
    """Write tool calls into the assistant's text, and tool results into the user's."""
    rewritten = []
    for turn in turns:
        checkpoint()
        if "tool_calls" in turn:
            functions = [call["function"] for call in turn["tool_calls"]]
            calls = [(function["name"], function["arguments"]) for function in functions]
            content = f"{turn['content']}\n{tool_format.write(calls)}".lstrip()
            rewritten.append({"role": "assistant", "content": content})
        else:
            rewritten.append(turn)
    return _with_role_as_user(rewritten, "tool", tool_format.result)


def with_tools_described(
    turns: list[Turn], tools: list[dict[str, Any]], tool_format: ToolFormat
) -> list[Turn]:
    """Describe the tools, and how to call them, in the system message."""
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
    description = (
        f"You can call these functions, each described in JSON:\n{functions}\n\n"
        f"To call one, reply in exactly this form:\n{example}"
    )
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": description}, *turns]
    system_turn = turns[0] | {"content": f"{turns[0]['content']}\n\n{description}"}
    return [system_turn, *turns[1:]]


def system_arrangements(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Yield versions of a conversation that ask less and less of a template's system role.

    The first is unchanged. In the next, any leading system messages are merged into one, and later
    ones become user messages. In the last, all of them become user messages.
    """
    yield turns
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    if leading:
        system_turn = {"role": "system", "content": _joined_content(leading)}
        yield [system_turn, *_with_role_as_user(turns[len(leading) :], "system")]
    yield _with_role_as_user(turns, "system")


def _with_role_as_user(turns: list[Turn], role: str, content_format: str = "{}") -> list[Turn]:
    """Turn the messages of `role` into user messages, with their content put in `content_format`.

    Each is merged with the user messages beside it, since many templates want roles to alternate.
    """
    groups: list[list[Turn]] = []
    previous_role = ""
    for turn in turns:
        neighbours = {previous_role, turn["role"]}
        previous_role = turn["role"]
        if turn["role"] == role:
            turn = {"role": "user", "content": content_format.format(turn["content"])}
        if neighbours in ({role}, {role, "user"}):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [group[0] | {"content": _joined_content(group)} for group in groups]


def _joined_content(turns: list[Turn]) -> str:
    return "\n\n".join(turn["content"] for turn in turns)
