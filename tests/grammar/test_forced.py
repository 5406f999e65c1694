"""The text that a grammar leaves no choice about."""

import pytest

from splitserve.errors import SplitserveError
from splitserve.request import Grammar, GrammarPart

ENDLESS_LIST = '{"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}'


@pytest.fixture(params=["xgrammar", "llguidance"])
def matcher(request, build):
    def matcher(kind, source):
        grammar = Grammar("start: @g0", (GrammarPart(kind, source, ""),), request.param)
        return build(grammar)[1].new_matcher()

    return matcher


@pytest.mark.parametrize(
    ("rule", "text"),
    [('"café " [ab]', "café "), ('"ab" "cd"?', "ab"), ('[ab] "c"', ""), ('"end"', "end")],
)
def test_it_ends_at_the_first_choice_and_moves_nothing(matcher, rule, text):
    own = matcher("ebnf", f"root ::= {rule}")
    assert own.forced() == own.forced() == text.encode()


@pytest.mark.parametrize(
    ("kind", "source", "piece"),
    [("ebnf", 'root ::= "ha" root', b"ha"), ("json_schema", ENDLESS_LIST, b'{"next": ')],
)
def test_a_grammar_may_force_text_for_ever(matcher, kind, source, piece):
    assert matcher(kind, source).forced().startswith(piece * 10)


def test_a_guessed_token_without_text_is_refused_quietly(matcher, capfd):
    own = matcher("regex", "abc")
    with pytest.raises(SplitserveError, match="does not allow"):
        own.accept(1)
    assert own.forced() == b"abc"
    assert not capfd.readouterr().err
