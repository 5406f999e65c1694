"""Choices, logprobs, penalties and limits, through the official client."""

import math
from collections import Counter

import pytest
import torch

from tests.support.checkpoints import SMOL, reference_logprobs
from tests.support.prompts import answer, prose
from tests.support.servers import at_once

STORY = "Once upon a time"


def complete(server, prompt=STORY, *, extra=None, **fields):
    how = {"temperature": 0, "max_tokens": 8, **fields}
    return server.openai.completions.create(model="default", prompt=prompt, extra_body=extra, **how)


def test_n_choices_compute_and_move_their_prompt_once(split, plain):
    prompt, how = prose("n", 150), {"n": 5, "temperature": 1, "seed": 4}
    reply = complete(split, prompt, **how)
    texts, length = [choice.text for choice in reply.choices], reply.usage.prompt_tokens
    assert [choice.index for choice in reply.choices] == list(range(5))
    assert len(set(texts)) == 5
    assert texts == [choice.text for choice in complete(plain, prompt, **how).choices]
    assert texts[0] == complete(plain, prompt, **how | {"n": 1}).choices[0].text
    assert (reply.trace["computed"], reply.trace["transferred"]) == (length, length - 1)
    over_grpc = split.client.generate_many([prose("grpc n", 150)], max_tokens=2, **how)
    assert sorted(each.finish.trace.computed > 16 for each in over_grpc) == [False] * 4 + [True]


def test_choices_stop_on_their_own_and_stream_alike(split):
    how = {"n": 3, "temperature": 1, "seed": 1, "stop": ["e ", "."], "max_tokens": 40}
    prompts = [STORY, split.client.tokenize("The sea")]
    whole, streamed = complete(split, prompts, **how), [""] * 6
    chunks = list(
        complete(split, prompts, stream=True, stream_options={"include_usage": True}, **how)
    )
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        streamed[choice.index] += choice.text
    assert streamed == [choice.text for choice in whole.choices]
    assert streamed[3:] == [each.text for each in complete(split, "The sea", **how).choices]
    assert streamed == [each.text for each in split.client.generate_many(prompts, **how)]
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens < 6 * 40
    assert whole.usage.prompt_tokens == 6
    split.wait_until_idle()


def test_chat_logprobs_spell_the_reply(split):
    how = {"model": SMOL, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    how |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"regex": "Hi 🦊"}}
    (choice,) = split.openai.chat.completions.create(**how).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == "Hi 🦊"
    assert choice.message.content == "Hi 🦊"
    assert any(each.token.startswith("bytes:\\x") for each in entries)
    for each in entries:
        top = [candidate.logprob for candidate in each.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert each.logprob <= top[0] <= 0
    chunks = [each.choices[0] for each in split.openai.chat.completions.create(**how, stream=True)]
    assert [each for chunk in chunks for each in chunk.logprobs.content] == entries
    assert "🦊" in [chunk.delta.content.strip() for chunk in chunks]


def test_echoed_logprobs_are_the_same_cold_cached_split_and_plain(smol, split, cramped, plain):
    prompt, how = prose("score", 130) + " 🦊 end", {"echo": True, "logprobs": 2, "max_tokens": 0}
    expected = complete(plain, prompt, **how).choices[0]
    replies = [complete(server, prompt, **how, n=2) for server in (split, split, cramped)]
    assert all(each.logprobs == expected.logprobs for reply in replies for each in reply.choices)
    assert (expected.text, expected.finish_reason) == (prompt, "length")
    assert replies[0].usage.completion_tokens == 0
    assert replies[0].trace["transferred"] == replies[0].usage.prompt_tokens - 1

    scores, tokens = expected.logprobs, split.client.tokenize(prompt)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert prompt[scores.text_offset[-1] :] == scores.tokens[-1] == " end"
    reference = reference_logprobs(smol, tokens)[:-1]
    ours = torch.tensor(
        [scores.token_logprobs[1:], [max(top.values()) for top in scores.top_logprobs[1:]]]
    )
    theirs = torch.stack(
        [reference[range(len(reference)), tokens[1:]], reference.max(dim=1).values]
    )
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)  # The cache is float16.


def test_a_generated_token_scores_as_it_was_sampled(split):
    first = split.client.generate(STORY, max_tokens=30, seed=2, top_logprobs=2, ignore_eos=True)
    prompt = [*split.client.tokenize(STORY), *first.token_ids]
    scored = split.client.generate(prompt, echo=True, max_tokens=1)
    assert [token.logprob for token in scored.echo.tokens[-30:]] == list(first.logprobs)
    echoed = complete(split, echo=True, logprobs=0, stream=True)
    assert (
        "".join(chunk.choices[0].text for chunk in echoed)
        == STORY + complete(split).choices[0].text
    )


def test_a_prompt_that_fills_the_pool_can_be_scored(cramped):
    reply = complete(cramped, [5] * 384, echo=True, logprobs=0, max_tokens=0)
    assert len(reply.choices[0].logprobs.token_logprobs) == 384


def test_penalties_and_bias_follow_their_definitions(smol, split):
    prompt = split.client.tokenize("One two, one two, one two, one")
    how = {"presence_penalty": 0.4, "frequency_penalty": -0.7, "repetition_penalty": 1.3}
    how |= {"logit_bias": {prompt[1]: 2.0, prompt[2]: -1.0}, "max_tokens": 16, "temperature": 0}
    output = list(split.client.generate(prompt, **how, ignore_eos=True).token_ids)
    logits = reference_logprobs(smol, prompt + output, normalize=False)[len(prompt) - 1 : -1]
    for step, (row, token) in enumerate(zip(logits, output, strict=True)):
        for seen in {*prompt, *output[:step]}:
            row[seen] = row[seen] / 1.3 if row[seen] > 0 else row[seen] * 1.3
        for seen, count in Counter(output[:step]).items():
            row[seen] -= 0.4 - 0.7 * count
        for biased, bias in how["logit_bias"].items():
            row[biased] += bias
        assert row.max() - row[token] < 0.05
    assert output != list(split.client.generate(prompt, max_tokens=16, temperature=0).token_ids)


def test_min_p(split):
    how = {"max_tokens": 30, "temperature": 1, "seed": 1, "top_logprobs": 1}

    def least(**more):
        tokens = split.client.generate(STORY, **how, **more).tokens
        return min(math.exp(token.logprob - token.top[0].logprob) for token in tokens)

    assert least() < 0.3 <= least(min_p=0.3) < 1


def test_end_tokens_and_min_tokens(split):
    eager = {"logit_bias": {"2": 100}}
    reply = complete(split, **eager)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", "stop")
    assert complete(split, **eager, extra={"min_tokens": 5}).usage.completion_tokens == 6
    shown = complete(
        split, **eager, max_tokens=2, extra={"ignore_eos": True, "skip_special_tokens": False}
    )
    assert shown.choices[0].text == "<|im_end|>" * 2
    usual = split.client.generate(STORY, max_tokens=8, temperature=0).tokens
    cut = complete(split, extra={"stop_token_ids": [usual[2].token_id]}).choices[0]
    assert (cut.text.encode(), cut.finish_reason) == (usual[0].data + usual[1].data, "stop")
    assert complete(split, stop=" ", extra={"min_tokens": 4}).usage.completion_tokens >= 5


STEERED = [
    {"presence_penalty": 1.5, "frequency_penalty": 0.5, "min_p": 0.05},
    {"repetition_penalty": 1.4, "top_logprobs": 4, "echo": True},
    {"regex": r"[A-Z][a-z]+( [a-z]+)*\.", "logit_bias": {30: -5}},
    {"json_schema": {"type": "array", "items": {"type": "string", "maxLength": 9}}},
]


@pytest.mark.parametrize(
    ("indices", "length"), [(range(4), 10), ((0, 2), 200)], ids=["batched", "preempted"]
)
def test_steering_is_the_same_in_any_schedule(plain, cramped, indices, length):
    def ask(server, index):
        how = {"max_tokens": length, "seed": index, "ignore_eos": True, **STEERED[index]}
        result = server.client.generate(prose(index, 9), **how)
        return answer(result), result.tokens, result.echo

    assert at_once(lambda index: ask(cramped, index), indices) == [ask(plain, i) for i in indices]


def test_tokenize_and_detokenize(split):
    text, messages = "A 🦊<|im_end|>", [{"role": "user", "content": "Hi"}]
    reply = split.http.post("/tokenize", json={"prompt": text}).json()
    tokens = split.client.tokenize(text)
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 8192}
    assert split.http.post("/detokenize", json={"tokens": tokens}).json() == {"text": "A 🦊"}
    assert split.client.detokenize(tokens, skip_special_tokens=False) == text
    chat = split.http.post("/tokenize", json={"messages": messages}).json()
    assert chat["tokens"] == split.client.tokenize(messages)
    assert (
        split.http.post("/detokenize", json={"tokens": [49152]}).json()["error"]["param"]
        == "tokens"
    )
