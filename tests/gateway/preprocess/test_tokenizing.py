"""Text that is converted in pieces gives what it would whole, in little memory."""

import random

import pytest
import transformers
from tokenizers import processors

from splitserve.errors import InvalidRequestError
from splitserve.gateway.preprocess.tokenizing.decoder import decode
from splitserve.gateway.preprocess.tokenizing.encoder import Encoder, PieceCache
from splitserve.pretrained.tokenizer import Tokenizer
from tests.support.preprocessors import request_memory, stops_when_cancelled
from tests.support.tokenizers import FAMILIES, random_text, trained

BPE_FAMILIES = ["llama3", "qwen", "tekken", "gpt2", "sentencepiece", "prepend"]
# What lies before a long run, what the run repeats, and what lies after it.
FAR_APART = [
    ("x\n", " ", "\ny"),
    ("!", "\n", "  \n"),
    ("x", "\n", "  \n"),
    ("!\n", "/", "!a"),
    ("中", "A", "a"),
    ("a", "中", "Ab"),
    ("!!", "\u0301", "a"),
    ("e", "\u0316", "\u0301"),
    ("", "\u0301", "\u0316" + "\u0301" * 900),
    ("<right>", "\n", "a"),
    ("a", "\n", "<left>"),
    ("a", " ", "<left>"),
    ("", "1", ""),
    ("!\x04\x04\x04", "!", ""),
]


@pytest.fixture(scope="module")
def smol_tokenizer(smol):
    return Tokenizer(smol)


@pytest.fixture(params=[*FAMILIES, "smol"])
def backend(request):
    if request.param == "smol":
        return request.getfixturevalue("smol_tokenizer").backend
    return trained(request.param)


def load(backend, folder):
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(
        folder
    )
    return Tokenizer(folder)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.thorough)]
)
def test_pieces_give_the_ids_of_the_whole(backend, seeds):
    encoder = Encoder(backend, piece_characters=1)
    for seed in seeds:
        rng = random.Random(seed)
        text = random_text(rng, rng.choice([5, 40]), rng.choice([30, 300, 1200]))
        assert encoder.encode(text) == backend.encode(text).ids, seed


def test_one_end_of_a_long_run_still_affects_the_other(backend):
    encoder = Encoder(backend, piece_characters=1)
    for before, unit, after in FAR_APART:
        text = before + unit * 1501 + after
        assert encoder.encode(text) == backend.encode(text).ids, (before, unit, after)


@pytest.mark.parametrize("family", BPE_FAMILIES)
def test_text_without_spaces_needs_little_memory(family):
    backend = trained(family)
    encoder = Encoder(backend, piece_characters=500)
    for unit in ("a", "A", " ", "\n", "中文", "017", "\u0301", "e\u0301", "🦊"):
        text = "x\n" + unit * (5000 // len(unit)) + "\ny"
        with request_memory(0.4e-3 * len(text.encode())):  # It is too little for one piece.
            token_ids = encoder.encode(text)
        assert token_ids == backend.encode(text).ids


def test_text_that_cannot_be_cut_is_charged_whole():
    encoder = Encoder(trained("unigram"), piece_characters=1)
    with request_memory(2):
        assert encoder.encode("a " * 10_000)
        with pytest.raises(InvalidRequestError, match="must be tokenized in one piece"):
            encoder.encode("a" * 20_000)


def test_a_token_takes_eight_bytes():
    token_ids = Encoder(trained("gpt2")).encode(" the" * 20_000)
    assert max(token_ids) > 256  # Python shares the small numbers by itself.
    assert len(set(map(id, token_ids))) == len(set(token_ids))


def test_a_text_is_given_up_once_it_is_too_long():
    # The end could not be tokenized at all.
    assert Encoder(trained("gpt2")).encode("a b " * 20_000 + "\ud800", max_tokens=100) is None


def test_texts_with_a_common_start_share_its_pieces(monkeypatch):
    backend = trained("llama3")
    encoder = Encoder(backend)
    start = random_text(random.Random(0), 30_000, 3)
    cached = PieceCache()
    encoder.encode(start, cached=cached)
    made = []
    make_piece = encoder._make_piece
    monkeypatch.setattr(encoder, "_make_piece", lambda *key: made.append(key) or make_piece(*key))
    for text in (start + "a", start[:-9] + " the end"):
        assert encoder.encode(text, cached=cached) == backend.encode(text).ids
    assert len(start) > 50_000 and len(made) == 2


@pytest.mark.parametrize("form", ["$A", "<s> $A", "$A </s>", "<s> <s> $A </s>"])
def test_special_tokens_go_where_the_post_processor_would_put_them(tmp_path, form):
    backend = type(trained("gpt2")).from_str(trained("gpt2").to_str())
    special = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(form, special_tokens=special)
    tokenizer = load(backend, tmp_path)
    for text in ("", "the end</s>"):
        assert tokenizer.encode(text) == backend.encode(text).ids


def test_pieces_give_the_text_of_the_whole(backend, tmp_path):
    tokenizer = load(backend, tmp_path)
    rng = random.Random(0)
    for _ in range(100):
        token_ids = backend.encode("</s>" * rng.randint(0, 3) + random_text(rng, 6, 4)).ids
        for _ in range(rng.randint(0, 3)):  # These break characters, or are past the vocabulary.
            stray = rng.choice([rng.randrange(300), tokenizer.size])
            token_ids.insert(rng.randint(0, len(token_ids)), stray)
        for skip in (False, True):
            text = decode(tokenizer, token_ids, skip_special_tokens=skip, piece_tokens=2)
            assert text == tokenizer.decode(token_ids, skip_special_tokens=skip)


def test_the_text_of_long_tokens_is_counted(smol_tokenizer):
    longest = max(range(smol_tokenizer.size), key=lambda id: len(smol_tokenizer.spelling(id)))
    with request_memory(8):
        assert decode(smol_tokenizer, [100] * 200_000, skip_special_tokens=True)
        with pytest.raises(InvalidRequestError, match="the text of"):
            decode(smol_tokenizer, [longest] * 200_000, skip_special_tokens=True)


def test_both_directions_can_be_cancelled(smol_tokenizer):
    encoder = Encoder(smol_tokenizer.backend)
    assert stops_when_cancelled(lambda: encoder.encode("1" * (8 << 20)))
    token_ids = [100] * 8_000_000
    assert stops_when_cancelled(lambda: decode(smol_tokenizer, token_ids, skip_special_tokens=True))
