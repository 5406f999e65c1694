"""A request is charged for what its prompts keep, and they share what is the same in all."""

import pytest

from splitserve.common.transcript import Turn
from splitserve.errors import InvalidRequestError
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.schema.base import parse
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.tokenizer import Tokenizer
from tests.support.preprocessors import make_preprocessor, request_memory, stops_when_cancelled
from tests.support.templates import CLOCK, WEATHER

OPTIONS = parse(Options, {})


@pytest.fixture(scope="module")
def preprocessor(tiny):
    return make_preprocessor(tiny, Tokenizer(tiny))


def test_only_the_tokens_stay_charged(preprocessor):
    conversation = parse(Conversation, {"messages": [{"role": "user", "content": "xy" * 40_000}]})
    with request_memory(20) as account:
        before = account.held_bytes
        (prompt,) = preprocessor.preprocess_all([PromptInput(conversation, OPTIONS)], 90_000)
        assert account.held_bytes - before == 8 * len(prompt.requests[0].prompt)


def test_the_tokens_of_many_prompts_add_up(preprocessor):
    inputs = [PromptInput([5] * 10_000, OPTIONS)] * 100
    with request_memory(4), pytest.raises(InvalidRequestError, match="its tokens"):
        preprocessor.preprocess_all(inputs, 50_000)


@pytest.mark.parametrize(("length", "size"), [(2000, "2002"), (70_000, "more than 1999")])
def test_a_prompt_that_is_too_long_is_refused(preprocessor, length, size, monkeypatch):
    monkeypatch.setattr(preprocessor.tokenizer, "longest_token", 128)
    text = "x" * length
    with pytest.raises(InvalidRequestError, match=f"maximum context length.*has {size} tokens"):
        preprocessor.preprocess_all([PromptInput(text, OPTIONS)], 1999)


def test_prompts_share_one_grammar(preprocessor):
    options = parse(Options, {"json_schema": {"description": "x" * 200_000}})
    inputs = [PromptInput("a", options.model_copy()) for _ in range(100)]
    inputs.append(PromptInput("a", parse(Options, {"json_schema": {"type": "array"}})))
    with request_memory(1):
        *same, other = (p.requests[0].grammar for p in preprocessor.preprocess_all(inputs, 100))
    assert len(set(map(id, same))) == 1
    assert other.parts[0].source == '{"type":"array"}'


def test_chats_with_other_tools_get_other_grammars(preprocessor):
    def chat(tool):
        fields = {"messages": [{"role": "user", "content": "?"}], "tool_choice": "required"}
        return parse(Conversation, fields | {"tools": [tool]})

    same_name = {"function": CLOCK["function"] | {"name": "get_weather"}}
    inputs = [PromptInput(chat(tool), OPTIONS) for tool in (WEATHER, same_name)]
    first, second = preprocessor.preprocess_all(inputs, 1000)
    assert first.requests[0].grammar.parts != second.requests[0].grammar.parts


def branches(num_messages, endings):
    prefix = [Turn("", "loose"), Turn("user", "?")] * num_messages
    return [ProgramPrompt(turns=(*prefix, *ending)) for ending in endings]


def test_branches_render_their_common_turns_once(preprocessor, monkeypatch):
    endings = [(Turn("user", text), Turn("", "-"), Turn("user", "!")) for text in ("a", "bb", "c")]
    prompts = branches(50, endings)
    expected = [tuple(preprocessor.tokenize(prompt)) for prompt in prompts]
    chats = []
    render = preprocessor.template.render
    monkeypatch.setattr(
        preprocessor.template, "render", lambda c, **more: chats.append(c) or render(c, **more)
    )
    tokenized = preprocessor.preprocess_all([PromptInput(p, OPTIONS) for p in prompts], 1000)
    assert [prompt.requests[0].prompt for prompt in tokenized] == expected
    assert len(chats) < 60


def test_a_large_fork_can_be_cancelled(preprocessor):
    inputs = [PromptInput(p, OPTIONS) for p in branches(250, [(Turn("user", "!"),)] * 2048)]
    assert stops_when_cancelled(lambda: preprocessor.preprocess_all(inputs, 10_000))
