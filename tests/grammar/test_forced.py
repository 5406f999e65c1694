"""A matcher reports the text that its grammar forces next, on both libraries."""

import pytest

from splitserve.errors import SplitserveError
from splitserve.request import Grammar, GrammarPart

ENDLESS_LIST = '{"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}'


@pytest.fixture(params=["xgrammar", "llguidance"])
def new_matcher(request, build):
    def new_matcher(kind, source):
        part = GrammarPart(kind=kind, source=source, field="")
        _, compiled = build(Grammar("start: @g0", (part,), backend=request.param))
        return compiled.new_matcher()

    return new_matcher


@pytest.mark.parametrize(
    ("rule", "text"),
    [('"café " [ab]', "café "), ('"ab" "cd"?', "ab"), ('[ab] "c"', ""), ('"end"', "end")],
)
def test_forced_text_ends_at_the_first_choice_and_moves_nothing(new_matcher, rule, text):
    matcher = new_matcher("ebnf", f"root ::= {rule}")
    assert matcher.forced() == matcher.forced() == text.encode()


@pytest.mark.parametrize(
    ("kind", "source", "piece"),
    [("ebnf", 'root ::= "ha" root', b"ha"), ("json_schema", ENDLESS_LIST, b'{"next": ')],
)
def test_a_grammar_may_force_text_for_ever(new_matcher, kind, source, piece):
    assert new_matcher(kind, source).forced().startswith(piece * 10)


def test_a_draft_token_without_text_is_refused_quietly(new_matcher, capfd):
    matcher = new_matcher("regex", "abc")
    with pytest.raises(SplitserveError, match="does not allow"):
        matcher.accept(1)
    assert matcher.forced() == b"abc"
    assert not capfd.readouterr().err
