"""Token bytes become whole characters, and no stop string or stop regex reaches the client."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError
from splitserve.gateway.postprocess.detokenizer import Detokenizer
from splitserve.gateway.schema.stop_regex import check_stop_regex
from splitserve.pretrained.tokenizer import Tokenizer


def pieces(tokens, *stops, patterns=()):
    """Feed the bytes of each token, and return the text that each one releases."""
    detokenizer = Detokenizer(stops, patterns)
    result = []
    for index, data in enumerate(tokens):
        result.append(detokenizer.feed(data, last=index == len(tokens) - 1))
        if detokenizer.stopped:
            break
    return result


def test_a_stop_string_never_leaks():
    assert pieces([b"aE", b"ND", b"b"], "END") == ["a", ""]


def test_held_text_is_released_when_it_cannot_be_a_stop():
    assert pieces([b"E", b"N", b"E", b"N"], "END") == ["", "", "EN", "EN"]


@given(st.text("ab\n", max_size=12), st.sampled_from(["ab+a", "(?m)^b", "(?<=a)b\n", "a{3}|bb"]))
def test_a_stop_regex_never_leaks(text, pattern):
    match = re.search(pattern, text)
    result = pieces([character.encode() for character in text], patterns=[pattern])
    assert "".join(result) == text[: match.start() if match else None]


def test_a_stop_regex_cannot_hold_up_the_gateway():
    assert check_stop_regex(r"\d{4}-\d{2}-\d{2}|[0-9a-f]{32}|\w{64}")
    for pattern in ("a*", "(a{999}){999}", "(?x)(a{999}) {999}", "a{9999}b{9999}", "("):
        with pytest.raises(ValueError):
            check_stop_regex(pattern)
    with pytest.raises(InvalidRequestError, match="too long"):
        pieces([b"a"] * 200, patterns=[r"(a|aa)+\1b(?!c)"])


def test_characters_arrive_whole():
    assert pieces([bytes([byte]) for byte in "🦊".encode()]) == ["", "", "", "🦊"]


@given(st.text("abé", max_size=12), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_how_the_bytes_are_cut_changes_nothing(text, stops):
    data = text.encode()
    whole = "".join(pieces([data], *stops))
    assert "".join(pieces([bytes([byte]) for byte in data], *stops)) == whole
    assert text.startswith(whole)
    assert not any(stop in whole for stop in stops)


@pytest.mark.parametrize(("model", "lead"), [("smol", ""), ("tiny", " ")])
def test_token_bytes_join_to_the_text(model, lead, request):
    tokenizer = Tokenizer(request.getfixturevalue(model))
    text = "the fox 🦊 ,\n\tsaid  你好\u00a0\u00ad ÿ ."
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == lead + text
    assert tokenizer.token_bytes(tokenizer.end_token) == tokenizer.token_bytes(10**6) == b""


@pytest.mark.parametrize("model", ["smol", "tiny"])
@pytest.mark.parametrize("text", ["", "the", " the", '"a": 🦊', "\n<|im_end|>", "</s>"])
def test_a_fragment_gains_and_loses_nothing(model, text, request):
    tokenizer = Tokenizer(request.getfixturevalue(model))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_fragment(text))).decode() == text


def test_a_stop_string_that_came_too_early_is_text():
    detokenizer = Detokenizer(["b", "abc"])
    assert detokenizer.feed(b"ab", last=False, may_stop=False) == ""
    assert (detokenizer.feed(b"xb", last=False), detokenizer.stopped) == ("abx", True)
