"""Programs over OpenAI's API, with the gateway as the endpoint."""

import json

import pytest

import splitserve as sgl
from tests.e2e.test_programs import CASES, run

PRIMER = "".join(f"Number: {n}\nNext: {n + 1}\nEnd\n" for n in (1, 3, 5))


@pytest.fixture
def api(split):
    return sgl.OpenAI("default", base_url=f"{split.url}/v1", api_key="none")


def test_it_writes_what_the_gateway_back_end_writes(api, split):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    plain = "Count: 1, 2,", sgl.gen("a", 6, stop=" 5"), "\nCode: ", sgl.gen("b", regex="[x-z]{2}")
    chat = sgl.user("Hi."), sgl.assistant("Well," + sgl.gen("a", 5)), sgl.user("JSON?")
    chat += (sgl.assistant(sgl.gen("b", schema=schema | {"additionalProperties": False})),)
    with sgl.RuntimeEndpoint(split.url) as gateway:
        for additions in (plain, chat):
            ours, theirs = (run(*additions, backend=each) for each in (gateway, api))
            assert (ours["a"], ours["b"]) == (theirs["a"], theirs["b"])
        assert theirs.messages() == ours.messages() and "a" in json.loads(theirs["b"])
        for context, choices in CASES[:2]:
            method = sgl.unconditional_likelihood_normalized
            for call in (sgl.select("x", choices), sgl.select("x", choices, choices_method=method)):
                assert len({run(context, call, backend=each)["x"] for each in (gateway, api)}) == 1


@pytest.mark.parametrize(("label", "requests"), [("Next", 1), ("Twice", 2)])
def test_speculation_reuses_the_tail_only_if_it_matches(api, split, label, requests):
    def program(s):
        s += PRIMER + "Number:" + sgl.gen("a", 5, stop="\n")
        s += f"\n{label}:" + sgl.gen("b", 5, stop="\n")

    def count():
        return split.metric("splitserve_requests_total", outcome="ok")

    expected, before = sgl.function(program).run(backend=api, temperature=0).text(), count()
    state = sgl.function(num_api_spec_tokens=20)(program).run(backend=api, temperature=0)
    assert (state.text(), count() - before) == (expected, requests)


def test_what_it_cannot_do_is_refused_by_name(api, split):
    refused = {
        "select": (sgl.user("Hi."), sgl.assistant(sgl.select("x", ["a", "b"]))),
        "in roles": (sgl.user("Hi."), sgl.gen("x")),
        "return_logprob": ("Hi", sgl.gen("x", return_logprob=True)),
        "temperature": ("Hi", sgl.gen("x", temperature=-1)),
    }
    for cause, additions in refused.items():
        with pytest.raises(sgl.InvalidRequestError, match=cause):
            run(*additions, backend=api)["x"]
