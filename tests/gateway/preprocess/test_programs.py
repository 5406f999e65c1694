"""A program's turns are rendered in place, and its known tokens are kept where they fit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common import transcript
from splitserve.common.transcript import Turn
from splitserve.errors import InvalidRequestError
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.preprocess.known_tokens import keep_known
from splitserve.gateway.preprocess.programs import ProgramPrompt, ProgramRenderer
from splitserve.pretrained.tokenizer import Tokenizer

PIECES = st.lists(
    st.sampled_from([" the", "t", "he", " ", "é", "🦊", "\n", "<", "</s>"]), max_size=5
)


@pytest.fixture(scope="module", params=["smol", "tiny"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.spelling, tokens))


@given(written=PIECES, num_kept_pieces=st.integers(0, 5), added=PIECES)
def test_known_tokens_are_kept_and_never_change_the_text(
    tokenizer, written, num_kept_pieces, added
):
    written = [piece for piece in written if piece != "</s>"]
    pieces = [tokenizer.encode("a"), *map(tokenizer.encode_fragment, written)]
    known = [token for piece in pieces for token in piece]
    fresh = tokenizer.encode("".join(["a", *written[:num_kept_pieces], *added]))
    tokens = keep_known(known, fresh, tokenizer)
    assert spelled(tokenizer, tokens) == spelled(tokenizer, fresh)
    assert tokens.count(tokenizer.end_token) == fresh.count(tokenizer.end_token)
    num_kept_tokens = sum(map(len, pieces[: num_kept_pieces + 1]))
    assert tokens[:num_kept_tokens] == known[:num_kept_tokens]


def render(turns, template):
    return ProgramRenderer(template).render(ProgramPrompt(turns=turns))


def turns(*pairs):
    return tuple(Turn(*pair) for pair in pairs)


def test_open_roles_and_text_between_roles(smol):
    template = ChatTemplate(Tokenizer(smol).pretrained)
    start = turns(("", ""), ("system", "S"), ("", "loose"))
    before = "<|im_start|>system\nS<|im_end|>\nloose"
    assert render(start, template) == before
    for role in ("user", "assistant"):
        assert render((*start, Turn(role, "x ")), template) == f"{before}<|im_start|>{role}\nx "


def test_text_between_roles_is_refused_where_the_template_has_no_place_for_it(tiny, tmp_path):
    file = tmp_path / "template"
    file.write_text("{% for m in messages %}{{ m.content }}{% endfor %}END")
    template = ChatTemplate(Tokenizer(tiny).pretrained, str(file))
    with pytest.raises(InvalidRequestError, match="between roles"):
        render(turns(("", ""), ("user", "a"), ("", "b"), ("user", "c"), ("", "")), template)


_TURNS = st.lists(
    st.builds(Turn, st.sampled_from(["", "user"]), st.text("ab", max_size=2)), max_size=3
)

_TRANSCRIPTS = st.builds(lambda text, rest: (Turn("", text), *rest), st.text("ab"), _TURNS)


@given(st.lists(_TRANSCRIPTS, min_size=1))
def test_a_prefix_and_each_rest_join_to_the_whole(transcripts):
    prefix = transcript.common_prefix(transcripts)
    for whole in transcripts:
        assert transcript.joined(prefix, transcript.suffix_after(prefix, whole)) == whole
