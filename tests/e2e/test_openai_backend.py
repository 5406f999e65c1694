"""Programs on the OpenAI back end, with our gateway as the endpoint."""

import contextlib
import json

import pytest

import splitserve as sgl
from splitserve.lang.openai_backend import _check_reply
from tests.e2e.test_programs import SELECT_CASES, run

# These examples lead the model to go on in the same pattern.
PRIMER = "".join(f"Number: {n}\nNext: {n + 1}\nEnd\n" for n in (1, 3, 5))


@pytest.fixture
def api(split):
    return sgl.OpenAI("default", base_url=f"{split.url}/v1", api_key="none")


def test_it_writes_what_the_gateway_back_end_writes(api, split):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    plain = "Count: 1, 2,", sgl.gen("a", 6, stop=" 5"), "\nCode: ", sgl.gen("b", regex="[x-z]{2}")
    chat = (
        sgl.user("Hi."),
        sgl.assistant("Well," + sgl.gen("a", 5)),
        sgl.user("JSON?"),
        sgl.assistant(sgl.gen("b", schema=schema | {"additionalProperties": False})),
    )
    with sgl.RuntimeEndpoint(split.url) as gateway:
        for additions in (plain, chat):
            expected = run(*additions, backend=gateway)
            state = run(*additions, backend=api)
            assert (expected["a"], expected["b"]) == (state["a"], state["b"])
        assert state.messages() == expected.messages()
        assert "a" in json.loads(state["b"])
        for context, choices in SELECT_CASES[:2]:
            method = sgl.unconditional_likelihood_normalized
            for call in (sgl.select("x", choices), sgl.select("x", choices, choices_method=method)):
                expected_choice = run(context, call, backend=gateway)["x"]
                assert run(context, call, backend=api)["x"] == expected_choice


@pytest.mark.parametrize(("label", "requests"), [("Next", 1), ("Twice", 2)])
def test_speculation_reuses_the_tail_only_if_it_matches(api, split, label, requests):
    def program(s):
        s += PRIMER + "Number:" + sgl.gen("a", 5, stop="\n")
        s += f"\n{label}:" + sgl.gen("b", 5, stop="\n")

    def num_requests():
        return split.metric("splitserve_requests_total", outcome="ok")

    expected = sgl.function(program).run(backend=api, temperature=0).text()
    before = num_requests()
    state = sgl.function(num_api_spec_tokens=20)(program).run(backend=api, temperature=0)
    assert (state.text(), num_requests() - before) == (expected, requests)


def test_speculation_gives_each_branch_a_sample_of_its_own(api):
    @sgl.function(num_api_spec_tokens=12)
    def program(s):
        s += PRIMER + "Number:" + sgl.gen("a", 5, stop="\n") + "\nNext:"
        forks = s.fork(2)
        forks += sgl.gen("b", 5, stop="\n")
        forks.join()

    metas = program.run(backend=api, temperature=0).get_meta_info("b")
    assert not any("speculated" in meta for meta in metas)


def test_speculation_in_a_chat_asks_for_each_whole_reply(api, monkeypatch):
    last_turns = []
    stream = api._stream

    def record_and_stream(turns, *args):
        last_turns.append(turns[-1])
        return stream(turns, *args)

    monkeypatch.setattr(api, "_stream", record_and_stream)

    @sgl.function(num_api_spec_tokens=12)
    def program(s):
        for _ in range(2):
            s += sgl.user("Again.") + sgl.assistant("Name: Ann\nJob: cook")
        for _ in range(2):
            s += sgl.user("Again.")
            s += sgl.assistant(
                "Name:" + sgl.gen("a", 5, stop="\n") + "\nJob:" + sgl.gen("b", 5, stop="\n")
            )
        s += sgl.user("Tell a story.") + sgl.assistant(sgl.gen("c", 12, stop="@"))

    state = program.run(backend=api, temperature=0, return_text_in_logprobs=False)
    assert state["c"]
    assert state["a"] == " Ann"
    assert last_turns == [("assistant", "")] * 3


@pytest.mark.parametrize(
    ("text", "reason", "stop", "enforced"),
    [("12", "stop", ["-"], True), ("12", "length", [], True), ("Sure", "length", [], False)],
)
def test_a_reply_that_is_cut_short_must_begin_like_its_regex(text, reason, stop, enforced):
    outcome = contextlib.nullcontext() if enforced else pytest.raises(sgl.InvalidRequestError)
    with outcome:
        _check_reply(text, {"finish_reason": {"type": reason}}, {"regex": r"\d+-\d+", "stop": stop})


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
