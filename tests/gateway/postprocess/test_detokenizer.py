"""Token bytes become whole characters, and no stop string or stop regex reaches the client."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.gateway.postprocess.detokenizer import Detokenizer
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


@given(st.text("abc", max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=4))
def test_exactly_what_may_begin_a_stop_string_is_held_back(text, stops):
    starts = [i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)]
    released = Detokenizer(stops).feed(text.encode(), last=False, may_stop=False)
    assert released == text[: min(starts, default=None)]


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
