"""OpenAI's HTTP API, through the official client wherever that can send the request."""

import json

import openai
import pytest

from tests.support.checkpoints import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = {"model": SMOL, "prompt": "Once upon a time", "temperature": 0}


def chat(server, **fields):
    return server.openai.chat.completions.create(
        **{"model": SMOL, "messages": QUESTION, "temperature": 0, **fields}
    )


def test_chat(split):
    reply = chat(split, extra_body={"cache_salt": "chat"})
    (choice,) = reply.choices
    usage = reply.usage
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert (reply.trace["cached"], reply.trace["computed"]) == (0, usage.prompt_tokens)
    for phase in ("queue", "prefill", "transfer", "decode"):
        assert reply.trace[f"{phase}_ms"] > 0

    history = [*QUESTION, choice.message, {"role": "user", "content": "And of Spain?"}]
    follow_up = chat(split, messages=history, max_tokens=5, extra_body={"cache_salt": "chat"})
    assert follow_up.usage.prompt_tokens_details.cached_tokens == follow_up.trace["cached"] >= 32


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_is_the_same_reply(split, include_usage):
    whole = chat(split)
    chunks = list(chat(split, stream=True, stream_options={"include_usage": include_usage}))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert chunks[-1].trace["cached"] + chunks[-1].trace["computed"] == whole.usage.prompt_tokens
    counts = [chunk.usage.completion_tokens for chunk in chunks if chunk.usage]
    assert counts == ([whole.usage.completion_tokens] if include_usage else [])


def test_completions_and_stop_strings(split):
    complete = split.openai.completions.create
    whole = complete(**STORY)
    text = whole.choices[0].text
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (16, "length")
    stop = text[20:29]
    cut = complete(**STORY, stop=["never said", stop])
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert cut.usage.completion_tokens < 16
    streamed = complete(**STORY, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == cut.choices[0].text
    kept = complete(
        **STORY, stop=stop, extra_body={"no_stop_trim": True, "max_completion_tokens": 16.0}
    )
    assert kept.choices[0].text == cut.choices[0].text + stop
    by_ids = complete(**STORY | {"prompt": split.client.tokenize(STORY["prompt"])})
    assert by_ids.choices[0].text == text


def test_limits_and_ignore_eos(split):
    assert chat(split, max_tokens=1).usage.completion_tokens == 1
    assert chat(split, max_completion_tokens=2).usage.completion_tokens == 2
    longer = chat(split).usage.completion_tokens + 3
    reply = chat(split, max_tokens=longer, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == longer


def test_sampling_fields_reach_the_sampler(split):
    def text(**fields):
        return split.openai.completions.create(**STORY | fields).choices[0].text

    hot = {"temperature": 1.5, "seed": 5}
    assert text(**hot) == text(**hot) != text()
    assert text(**hot, top_p=0.0001) == text(**hot, extra_body={"top_k": 1}) == text()


def test_null_and_neutral_fields_are_absent(split):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    inert = {"n": 1, "stop": "", "seed": None, "presence_penalty": 0, "user": "u", "tools": None}
    assert chat(split, messages=parts, **inert).choices == chat(split).choices


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2**40}, "top_k"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 10**12}, "max_tokens"),
        ({"stop": [5]}, "stop.0"),
        ({"prompt": "word " * 10**6}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a", 5]}, "prompt"),
        ({"prompt": ["a", [49152]]}, "prompt"),
        ({"prompt": ["a"] * 17, "n": 128}, "prompt"),
        ({"n": 129}, "n"),
        ({"prompt": [[]] * 3000}, "prompt"),
        ({"prompt": [5] * 8000, "n": 128, "echo": True, "logprobs": 20}, "echo"),
        ({"logit_bias": dict.fromkeys(range(4096), 1), "n": 128}, "logit_bias"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
        ({"top_logprobs": 10**6}, "top_logprobs"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": {"5": float("nan")}}, "logit_bias.5"),
        ({"temperature": float("inf")}, "temperature"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"regex": "a", "ebnf": "b"}, "regex"),
        ({"json_schema": {"enum": ["a" * 300_000]}}, "json_schema"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "json_schema"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_a_bad_field_is_named(split, fields, named):
    reply = split.http.post("/v1/completions", content=json.dumps(STORY | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, named)
    assert named in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "a", "top_p": NaN}', b'"\xff"', b"[" * 10**5],
    ids=range(6),
)
def test_a_broken_body_is_refused(split, body):
    reply = split.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_empty_assistant_turn_may_be_null(split):
    def choices_after(content):
        messages = [*QUESTION, {"role": "assistant", "content": content}, *QUESTION]
        return chat(split, messages=messages, max_tokens=4).choices

    assert choices_after(None) == choices_after("")


def test_images_and_unknown_models_are_refused(split):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="takes only text"):
        chat(split, messages=image)
    with pytest.raises(openai.NotFoundError, match=SMOL):
        chat(split, model="other")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "limit"), [("split", 8192), ("cramped", 384)])
def test_a_prompt_over_the_context_or_the_pool_gets_a_400(request, name, limit, stream):
    server = request.getfixturevalue(name)
    for length, max_tokens in [(limit + 1, 1), (limit, 1), (limit - 5, 6)]:
        body = {"prompt": [5] * length, "max_tokens": max_tokens, "stream": stream}
        reply = server.http.post("/v1/completions", json=body)
        assert reply.status_code == 400
        assert f"is {limit} tokens" in reply.json()["error"]["message"]
    body = {"prompt": [5] * 380, "max_tokens": 4, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 384


def test_models_and_probes(split):
    assert [model.id for model in split.openai.models.list()] == [SMOL]
    assert split.openai.models.retrieve(SMOL).max_model_len == 8192
    assert [split.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    workers = split.workers()
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    assert len({split.popen.pid, *(worker["pid"] for worker in workers)}) == 3
    assert set(workers[0]["pages"]) == {"free", "cached", "held", "quarantined", "total"}


def test_the_event_stream_is_plain_data_lines(split):
    text = split.http.post("/v1/completions", json=STORY | {"stream": True}).text
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(json.loads(event.removeprefix("data: "))["choices"] for event in events)
