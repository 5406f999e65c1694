"""OpenAI's Responses API, through the openai package."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from tests.support.events import checked_events
from tests.support.prompts import prose
from tests.support.templates import WEATHER

pytestmark = pytest.mark.xdist_group("dialects")
FUNCTION = {"type": "function", **WEATHER["function"]}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "[ab]{3}"},
}
NAMESPACE = {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [FUNCTION]}
THINKS = {"reasoning": {"effort": "high"}, "thinking_budget": 6}
BODY = {"model": "tiny", "input": "Is it warm?", "seed": 1, "max_output_tokens": 300}


def post(server, **fields):
    return server.http.post("/v1/responses", json=BODY | fields)


def without_ids(items):
    return [{name: value for name, value in item.items() if name != "id"} for item in items]


@pytest.mark.parametrize(
    ("fields", "types"),
    [
        ({"max_output_tokens": 9, "ignore_eos": True}, ["message"]),
        (THINKS | {"regex": "[a-z]{5}"}, ["reasoning", "message"]),
        (THINKS | {"tools": [FUNCTION], "tool_choice": FUNCTION}, ["reasoning", "function_call"]),
        ({"tools": [PATCH, {"type": "web_search"}], "tool_choice": PATCH}, ["custom_tool_call"]),
    ],
)
def test_a_stream_is_valid_and_adds_up_to_the_whole_reply(server, fields, types):
    fields = {"reasoning": {"effort": "none"}} | fields
    whole = post(server, **fields).json()
    Response.model_validate(whole)
    assert [item["type"] for item in whole["output"]] == types
    assert bool(whole["usage"]["output_tokens_details"]["reasoning_tokens"]) == (len(types) == 2)

    events = checked_events(server, "/v1/responses", BODY | fields, ResponseStreamEvent)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    status = "incomplete" if "ignore_eos" in fields else "completed"
    assert (events[-1]["type"], whole["status"]) == (f"response.{status}", status)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for item in done:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(deltas) == text


def test_the_history_becomes_the_same_prompt_as_in_chat(server):
    options = {"model": "tiny", "tools": [NAMESPACE], "instructions": "Be brief."}
    extra = {"thinking_budget": 4, "seed": 1}
    with server.openai.responses.stream(
        input="Is it warm?",
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "low"},
        extra_body=extra,
        **options,
    ) as stream:
        thought, call = stream.get_final_response().output
    assert (call.namespace, call.name) == ("mcp__sky__", "get_weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17"}
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Is it warm?"}]}]
    history += [thought.to_dict(), call.to_dict(), result]
    reply = post(server, input=history, max_output_tokens=20, **options).json()

    name = "mcp__sky__get_weather"
    chat_call = {"id": call.call_id, "function": {"name": name, "arguments": call.arguments}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is it warm?"},
        {"role": "assistant", "reasoning": thought.content[0].text, "tool_calls": [chat_call]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "17"},
    ]
    tools = [{"function": WEATHER["function"] | {"name": name}}]
    body = {"messages": messages, "tools": tools, "seed": 1, "max_tokens": 20}
    chat = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert reply["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]


def test_a_schema_is_parsed(server):
    class Answer(BaseModel):
        is_warm: bool

    reply = server.openai.responses.parse(
        model="other-name", input="?", text_format=Answer, reasoning={"effort": "none"}
    )
    assert isinstance(reply.output_parsed, Answer)
    assert reply.model == "other-name"


@pytest.mark.parametrize(
    ("fields", "named", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole history"),
        ({"conversation": "conv_1"}, "conversation", "send the whole history"),
        ({"background": True}, "background", "not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "send the item"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.content",
            "needs an image_url",
        ),
        ({"input": "a b " * 20000}, "input", "maximum context length is 16384"),
        ({"n": 2}, "n", "not supported"),
        ({"temprature": 2}, "temprature", "did you mean temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.openai.responses.create(model="tiny", input="?", stream=True, extra_body=fields)
    assert refusal.value.param == named


def test_ten_turns_in_the_shape_of_codex_reuse_their_prompts(server):
    options = THINKS | {"instructions": prose("rules", 150), "store": False}
    options |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    options |= {"client_metadata": {"a": "b"}, "text": {"verbosity": "low"}}
    options |= {"tools": [FUNCTION, PATCH, NAMESPACE, {"type": "web_search"}]}
    history = [{"type": "message", "role": "user", "content": "Mend the clock."}]
    previous_length = 0
    for turn in range(10):
        body = BODY | options | {"input": history, "tool_choice": [FUNCTION, PATCH][turn % 2]}
        reply = checked_events(server, "/v1/responses", body, ResponseStreamEvent)[-1]["response"]
        usage = reply["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] >= 0.95 * previous_length
        previous_length = usage["input_tokens"]
        call = reply["output"][-1]
        result = {"type": f"{call['type']}_output", "call_id": call["call_id"]}
        history += [*reply["output"], result | {"output": json.dumps(prose(turn, 20))}]
        if turn % 3 == 2:
            history.append({"role": "developer", "content": "The sandbox has changed."})
