"""SGLang's own routes, and its own frontend against them."""

import json

import pytest
import sglang

import splitserve
from tests.e2e.test_programs import CASES
from tests.support.prompts import prose

GREEDY = {"temperature": 0, "max_new_tokens": 5}


@pytest.fixture
def theirs(split):
    return sglang.RuntimeEndpoint(split.url)


def tour(sgl):
    @sgl.function
    def program(s):
        s += "Facts.\nThe sky is" + sgl.gen("sky", max_tokens=8, stop=".") + ".\n"
        s += "Days in a week: " + sgl.gen_int("days", max_tokens=4) + "\n"
        s += "Address: " + sgl.gen("address", regex=r"\d{1,3}(\.\d{1,3}){3}") + "\n"
        s += "Ice is " + sgl.select("ice", ["hot", "cold"]) + ".\n"
        forks = s.fork(2)
        for fork, animal in zip(forks, ["Cats", "Fish"], strict=False):
            fork += animal + sgl.gen("fact", max_tokens=5)
        forks.join()
        s += s["fact"][1]

    return program


def test_sglangs_frontend_gets_what_ours_does(split, theirs):
    with splitserve.RuntimeEndpoint(split.url) as ours:
        expected = tour(splitserve).run(backend=ours, temperature=0)
    state = tour(sglang).run(backend=theirs, temperature=0)
    assert state.text() == expected.text()
    assert state["fact"] == expected["fact"] and state["ice"] == "cold"
    assert state.get_meta_info("sky")["finish_reason"] == {"type": "stop", "matched": "."}
    streamed = tour(sglang).run(backend=theirs, temperature=0, stream=True)
    pieces = list(streamed.text_iter())
    assert len(pieces) > 5 and "".join(pieces) == expected.text()


@pytest.mark.parametrize(
    "method",
    ["token_length_normalized", "greedy_token_selection", "unconditional_likelihood_normalized"],
)
def test_sglangs_select_agrees_with_ours(split, theirs, method):
    def pick(sgl, backend, context, choices):
        @sgl.function
        def program(s):
            s += context + sgl.select("x", choices, choices_method=getattr(sgl, method))

        state = program.run(backend=backend)
        return state["x"], state.get_meta_info("x")["normalized_prompt_logprobs"]

    with splitserve.RuntimeEndpoint(split.url) as ours:
        for case in CASES[:4]:
            choice, means = pick(splitserve, ours, *case)
            assert pick(sglang, theirs, *case) == (choice, pytest.approx(means))


def test_flushing_empties_every_cache(split, theirs):
    def cached():
        body = {"text": prose("flush", 50), "sampling_params": {"max_new_tokens": 0}}
        count = split.http.post("/generate", json=body).json()["meta_info"]["cached_tokens"]
        split.wait_until_idle()
        return count

    assert (cached(), cached()) == (0, 48)
    theirs.flush_cache()
    assert [worker["pages"]["cached"] for worker in theirs.get_server_info()["workers"]] == [0, 0]
    assert cached() == 0
    assert split.http.get("/model_info").json()["model_path"] == theirs.get_model_name()


def test_lists_token_ids_and_streams(split):
    ids, expected = split.client.tokenize("One, two,"), " three, four, five"
    one = split.http.post("/generate", json={"input_ids": ids, "sampling_params": GREEDY}).json()
    assert one["text"] == split.client.detokenize(one["output_ids"]) == expected
    assert one["meta_info"]["finish_reason"] == {"type": "length", "length": 5}
    body = {"text": ["One, two,"] * 2, "sampling_params": [GREEDY, GREEDY | {"stop": ",", "n": 2}]}
    many = split.http.post("/generate", json=body).json()
    assert [each["text"] for each in many] == [expected, " three", " three"]
    body = {"text": "One, two,", "sampling_params": GREEDY, "stream": True}
    *events, done, _ = split.http.post("/generate", json=body).text.split("\n\n")
    texts = [json.loads(each.removeprefix("data: "))["text"] for each in events]
    assert done == "data: [DONE]" and texts[-1] == expected
    assert len(texts) > 1 and all(map(expected.startswith, texts))


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"text": [1, 2]}, "text"),
        ({"input_ids": "a"}, "input_ids"),
        ({"text": "a", "image_data": "x"}, "image_data"),
        ({"text": "a", "sampling_params": {"custom_params": {}}}, "custom_params"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"text": "a", "sampling_params": {"stop_regex": "("}}, "stop_regex"),
        ({"text": ["a"] * 3, "sampling_params": [{}, {}]}, "sampling_params"),
    ],
)
def test_a_bad_request_names_its_field(split, body, field):
    reply = split.http.post("/generate", json=body)
    assert reply.status_code == 400 and field in reply.json()["error"]["message"]
