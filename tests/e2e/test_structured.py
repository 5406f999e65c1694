"""Structured output, tools and reasoning, through the clients that applications use."""

import json
import re
import subprocess
from typing import Literal

import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

from tests.support import templates
from tests.support.checkpoints import SMOL
from tests.support.programs import require
from tests.support.servers import Server
from tests.support.templates import CLOCK, WEATHER

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    rank: int = pydantic.Field(ge=1, le=9)


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    note: str | None = pydantic.Field(max_length=12)


def chat(server, extra=None, call=None, **fields):
    """Send a chat request with `call`, which by default is `create`. `extra` has our own fields."""
    call = call or server.openai.chat.completions.create
    defaults = {"model": "default", "messages": QUESTION, "temperature": 0, "max_tokens": 90}
    return call(extra_body=extra, **defaults | fields)


def streamed(server, **fields):
    """Stream a reply, and return the choice that the official client builds from its deltas."""
    with chat(server, call=server.openai.chat.completions.stream, **fields) as stream:
        return stream.get_final_completion().choices[0]


def calls(choice):
    """Return the id, name and arguments of each tool call."""
    tool_calls = choice.message.tool_calls
    return [(call.id, call.function.name, call.function.arguments) for call in tool_calls]


def test_parse_with_a_pydantic_model(split):
    parse = split.openai.chat.completions.parse
    choices = chat(split, call=parse, response_format=Trip, n=2, temperature=1, seed=0).choices
    assert all(isinstance(choice.message.parsed, Trip) for choice in choices)
    assert streamed(split, response_format=Place).message.parsed.city in ("Paris", "Rome")
    chat(split, messages=[*QUESTION, choices[0].message, *QUESTION], max_tokens=1)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"regex": r"\d{3}-[a-z]{2}"}, r"\d{3}-[a-z]{2}"),
        ({"ebnf": 'root ::= "x" [0-9] | "y"'}, r"x\d|y"),
        ({"choices": ["sun", "rain 🌧"]}, "sun|rain 🌧"),
        ({"choices": ["a", "ab"], "ignore_eos": True}, "ab"),
        ({"regex": "a{1,3}", "logit_bias": {"2": 100}, "min_tokens": 1}, "a+"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}, r"\{.*\}"),
    ],
)
def test_a_reply_that_stops_matches(split, extra, pattern):
    (choice,) = chat(split, extra).choices
    assert choice.finish_reason == "stop"
    assert re.fullmatch(pattern, choice.message.content)


def test_a_text_that_is_cut_short_does_not_claim_to_have_stopped(split):
    for limit in ({"stop": "-"}, {"max_tokens": 2}):
        assert chat(split, {"regex": r"\d{3}-\d"}, **limit).choices[0].finish_reason == "length"


def test_bad_requests_leave_a_stream_beside_them_unharmed(split):
    options = {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    expected = split.client.generate("A tale", **options)
    chunks = split.client.stream("A tale", **options)
    first = next(chunks)
    schema = {"properties": {"tags": {"uniqueItems": True}}}
    wrong = {
        "response_format.json_schema.schema.properties.tags.uniqueItems": {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}
        },
        "top_logprobs": {"logprobs": True, "top_logprobs": 10**6},
        "ebnf": {"ebnf": "root ::= missing"},
        "stop_token_ids": {"regex": "7", "stop_token_ids": split.client.tokenize("7")},
    }
    for field, extra in wrong.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(split, extra, stream=True)
        assert refusal.value.param == field
    assert first.text + "".join(chunk.text for chunk in chunks) == expected.text


def test_a_tool_round_trip_on_a_template_without_tools(split):
    options = {"tools": [CLOCK, WEATHER], "tool_choice": WEATHER, "seed": 0}
    (choice,) = chat(split, **options).choices
    ((call_id, name, arguments),) = calls(choice)
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert name == "get_weather"
    assert json.loads(arguments).keys() == {"city", "celsius"}
    joined = streamed(split, **options)
    assert (calls(joined), joined.message.content) == (calls(choice), None)

    result = {"role": "tool", "tool_call_id": call_id, "content": "It is 17 degrees and rainy."}
    messages = [*QUESTION, choice.message, result]
    assert "17" in chat(split, messages=messages, tools=[WEATHER]).choices[0].message.content
    (over_grpc,) = split.client.generate(QUESTION, temperature=0, **options).tool_calls
    assert (over_grpc.id, over_grpc.name, over_grpc.arguments) == (call_id, name, arguments)


def test_the_older_functions_and_allowed_tools(split):
    options = {"functions": [WEATHER["function"]], "function_call": {"name": "get_weather"}}
    (choice,) = chat(split, **options).choices
    assert choice.finish_reason == "function_call"
    assert choice.message.function_call.name == "get_weather"
    result = {"role": "function", "name": "get_weather", "content": "Rain."}
    messages = [*QUESTION, choice.message, result]
    chat(split, messages=messages, functions=options["functions"], max_tokens=1)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    (choice,) = chat(split, tools=[WEATHER, CLOCK], tool_choice=allowed).choices
    assert {name for _, name, _ in calls(choice)} == {"get_time"}
    (cut,) = chat(split, tools=[WEATHER], tool_choice="required", max_tokens=3).choices
    assert (cut.finish_reason, cut.message.content) == ("length", "")


@pytest.fixture(scope="module", params=["HERMES", "LLAMA3", "MISTRAL"])
def templated(request, split, tmp_path_factory):
    """A gateway with another family's chat template, in front of the workers of `split`."""
    file = tmp_path_factory.mktemp("template") / "chat.jinja"
    file.write_text(getattr(templates, request.param))
    flags = [f"--{worker['role']}-workers={worker['address']}" for worker in split.workers()]
    if request.param == "MISTRAL":
        flags.append("--grammar-backend=llguidance")
    with Server(SMOL, "--chat-template", file, *flags, role="gateway") as gateway:
        gateway.family = request.param
        yield gateway


def test_required_and_parallel_calls_in_each_format(templated):
    options = {"tools": [CLOCK], "tool_choice": "required", "seed": 0}
    (single,) = chat(templated, parallel_tool_calls=False, **options).choices
    assert (single.finish_reason, calls(single)[0][1:]) == ("tool_calls", ("get_time", "{}"))
    # Forbid the tokens that would end the list of calls.
    no_end = {templated.client.tokenize(text)[-1]: -100 for text in ("]", "}]", "}}]", "{}}]")}
    (several,) = chat(templated, {"ignore_eos": True, "logit_bias": no_end}, **options).choices
    assert len({call_id for call_id, _, _ in calls(several)}) > 1
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": "noon"}
        for call_id, _, _ in calls(several)
    ]
    chat(templated, messages=[*QUESTION, several.message, *results], tools=[CLOCK], max_tokens=1)
    if templated.family == "HERMES":
        check_that_a_grammar_starts_after_the_thought(templated)


def check_that_a_grammar_starts_after_the_thought(server):
    # This model has never learnt to think, so it is led into copying the end of a thought.
    thought = "<think>\nIt may rain.\n</think>\n\nrain"
    messages = [*QUESTION, {"role": "assistant", "content": thought}] * 3 + QUESTION
    extra = {"choices": ["RAIN", "SUN"], "chat_template_kwargs": {"enable_thinking": True}}
    for choice in (
        chat(server, extra, messages=messages).choices[0],
        streamed(server, extra=extra, messages=messages),
    ):
        assert choice.message.reasoning_content == "It may rain."
        assert choice.message.content in ("RAIN", "SUN")


def test_a_final_assistant_message_is_continued(split):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = chat(split, {"continue_final_message": True}, messages=messages, max_tokens=2)
    assert reply.choices[0].message.content == " 4"


def test_langchain(split):
    model = ChatOpenAI(
        base_url=f"{split.url}/v1", api_key="none", model=SMOL, temperature=0, max_tokens=40
    )
    question = "What is the capital of France?"
    assert "Paris" in model.invoke(question).content
    streamed_text = "".join(chunk.content for chunk in model.stream(question))
    assert streamed_text == model.invoke(question).content
    for method in ("json_schema", "function_calling"):
        place = model.with_structured_output(Place, method=method).invoke(question)
        assert isinstance(place, Place)


def test_grpcurl_through_reflection(split):
    require("grpcurl")
    request = {"prompt": {"messages": {"messages": QUESTION}}, "choices": ["sun", "rain"], "n": 2}
    method = "splitserve.v1.InferenceService/Generate"
    command = ["grpcurl", "-plaintext", "-d", json.dumps(request), split.grpc_address, method]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    responses = json.loads("[" + output.replace("}\n{", "},{") + "]")
    for choice in (0, 1):
        chunks = [response for response in responses if response.get("choice", 0) == choice]
        assert "".join(chunk.get("text", "") for chunk in chunks) in ("sun", "rain")
        assert chunks[-1]["finish"]["reason"] == "FINISH_REASON_STOP"
