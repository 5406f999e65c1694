"""Anthropic's Messages API, through the anthropic package."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.events import checked_events
from tests.support.prompts import prose
from tests.support.templates import WEATHER

pytestmark = pytest.mark.xdist_group("dialects")
TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
QUESTION = [{"role": "user", "content": "Is it warm?"}]
BODY = {"model": "tiny", "messages": QUESTION, "max_tokens": 300}
THINKING = {"type": "enabled", "budget_tokens": 6}
ONE_CALL = {"type": "any", "disable_parallel_tool_use": True}
SEEDED = {"extra_body": {"seed": 1}}


def test_a_tool_round_trip_with_the_stream_helper(server):
    messages = server.anthropic.messages
    options = BODY | SEEDED | {"tools": [TOOL], "thinking": THINKING}
    with messages.stream(**options, tool_choice=ONE_CALL) as stream:
        streamed = stream.get_final_message()
    thought, call = streamed.content
    assert (thought.type, streamed.stop_reason) == ("thinking", "tool_use")
    assert call.input["city"] in ("Paris", "Rome")
    whole = Message.model_validate(messages.create(**options, tool_choice=ONE_CALL).to_dict())
    assert (whole.content[0].to_dict(), whole.content[1].input) == (thought.to_dict(), call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "17"}
    history = [*QUESTION, {"role": "assistant", "content": streamed.content}]
    history.append({"role": "user", "content": [result]})
    counted = messages.count_tokens(model="tiny", messages=history, tools=[TOOL], thinking=THINKING)
    usage = messages.create(**options | {"messages": history, "max_tokens": 5}).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens > 0

    chat_call = {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
    chat = [
        *QUESTION,
        {"role": "assistant", "reasoning": thought.thinking, "tool_calls": [chat_call]},
    ]
    chat.append({"role": "tool", "tool_call_id": call.id, "content": "17"})
    tools = [{"function": {"name": TOOL["name"], "parameters": TOOL["input_schema"]}}]
    body = {"messages": chat, "tools": tools, "reasoning_effort": "high"}
    assert server.http.post("/tokenize", json=body).json()["count"] == counted.input_tokens


def test_stop_reasons_and_a_schema(server):
    def create(**fields):
        return server.anthropic.messages.create(**BODY | SEEDED | fields)

    cut = create(max_tokens=12, extra_body={"seed": 1, "allowed_token_ids": list(range(70, 90))})
    (block,) = cut.content
    assert (block.type, cut.stop_reason, cut.usage.output_tokens) == ("text", "max_tokens", 12)
    stop = block.text[5:8]
    stopped = create(
        stop_sequences=[stop], extra_body={"seed": 1, "allowed_token_ids": list(range(70, 90))}
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    output_format = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    formatted = create(output_config={"format": output_format})
    assert (formatted.content[0].text, formatted.stop_reason) == ('"yes"', "end_turn")


def test_errors_have_anthropics_shape(server):
    def error_of(error_class, client=server.anthropic, **fields):
        with pytest.raises(error_class) as refusal:
            client.messages.create(**BODY | fields)
        assert refusal.value.body["type"] == "error"
        return refusal.value.body["error"]

    long = [{"role": "user", "content": "a b " * 20000}]
    assert error_of(anthropic.BadRequestError, messages=long)["message"].startswith(
        "prompt is too long: "
    )
    assert error_of(anthropic.NotFoundError, model="claude")["type"] == "not_found_error"
    stranger = server.anthropic.with_options(api_key="wrong")
    assert error_of(anthropic.AuthenticationError, stranger)["type"] == "authentication_error"
    image = [
        {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": ""}}]}
    ]
    assert "takes only text" in error_of(anthropic.BadRequestError, messages=image)["message"]


def test_ten_turns_in_the_shape_of_claude_code_reuse_their_prompts(server):
    assert server.http.head("/").status_code == 200
    cached = {"cache_control": {"type": "ephemeral"}}
    options = {"max_tokens": 32000, "thinking": THINKING, "tool_choice": ONE_CALL, "seed": 1}
    options |= {"context_management": {"edits": []}, "metadata": {"user_id": "a"}}
    options |= {"output_config": {"effort": "high"}}
    options["tools"] = [TOOL | cached, {"type": "web_search_20250305", "name": "web_search"}]
    history = [{"role": "user", "content": [{"type": "text", "text": "Mend the clock."} | cached]}]
    previous_length = 0
    for turn in range(10):
        system = [f"x-anthropic-billing-header: cch={turn};", prose("manual", 150)]
        body = BODY | options | {"messages": history}
        body["system"] = [{"type": "text", "text": text} | cached for text in system]
        events = checked_events(server, "/v1/messages?beta=true", body, RawMessageStreamEvent)
        assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
        usage = events[-2]["usage"]
        assert usage["cache_read_input_tokens"] >= 0.95 * previous_length
        previous_length = usage["input_tokens"] + usage["cache_read_input_tokens"]
        assert events[0]["message"]["usage"]["input_tokens"] == previous_length

        content = server.http.post("/v1/messages", json=body).json()["content"]
        text = [{"type": "text", "text": prose(turn, 20)}]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": text}
        history += [
            {"role": "assistant", "content": content},
            {"role": "user", "content": [result]},
        ]
        if turn % 3 == 2:
            history.append({"role": "system", "content": "The plan has changed."})
