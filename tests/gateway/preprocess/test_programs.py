import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common import transcript
from splitserve.common.transcript import Turn
from splitserve.errors import InvalidRequestError
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.preprocess.programs import keep_known, render
from splitserve.pretrained.tokenizer import Tokenizer

PIECES = st.lists(
    st.sampled_from([" the", "t", "he", " ", "é", "🦊", "\n", "<", "</s>"]), max_size=5
)


@pytest.fixture(scope="module", params=["smol", "tiny"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.spelling, tokens))


@given(written=PIECES, kept=st.integers(0, 5), added=PIECES)
def test_known_tokens_are_kept_and_never_change_the_text(tokenizer, written, kept, added):
    written = [piece for piece in written if piece != "</s>"]
    pieces = [tokenizer.encode("a"), *map(tokenizer.encode_fragment, written)]
    known = [token for piece in pieces for token in piece]
    anew = tokenizer.encode("".join(["a", *written[:kept], *added]))
    tokens = keep_known(known, anew, tokenizer)
    assert spelled(tokenizer, tokens) == spelled(tokenizer, anew)
    assert tokens.count(tokenizer.end_token) == anew.count(tokenizer.end_token)
    count = sum(map(len, pieces[: kept + 1]))
    assert tokens[:count] == known[:count]


def turns(*pairs):
    return tuple(Turn(*pair) for pair in pairs)


def test_open_roles_and_text_between_roles(smol):
    template = ChatTemplate(Tokenizer(smol).pretrained)
    start = turns(("", ""), ("system", "S"), ("", "loose"))
    before = "<|im_start|>system\nS<|im_end|>\nloose"
    assert render(start, template) == before
    for role in ("user", "assistant"):
        assert render((*start, Turn(role, "x ")), template) == f"{before}<|im_start|>{role}\nx "


def test_text_between_roles_is_refused_where_the_template_hides_the_seam(tiny, tmp_path):
    file = tmp_path / "template"
    file.write_text("{% for m in messages %}{{ m.content }}{% endfor %}END")
    template = ChatTemplate(Tokenizer(tiny).pretrained, str(file))
    with pytest.raises(InvalidRequestError, match="between roles"):
        render(turns(("", ""), ("user", "a"), ("", "b"), ("user", "c"), ("", "")), template)


_TURNS = st.lists(
    st.builds(Turn, st.sampled_from(["", "user"]), st.text("ab", max_size=2)), max_size=3
)


@given(st.lists(st.builds(lambda a, rest: (Turn("", a), *rest), st.text("ab"), _TURNS), min_size=1))
def test_a_prefix_and_each_rest_join_to_the_whole(wholes):
    prefix = transcript.common(wholes)
    for whole in wholes:
        assert transcript.joined(prefix, transcript.after(prefix, whole)) == whole
