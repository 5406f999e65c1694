"""Small tokenizers, trained on the spot, with the habits of each family's real one."""

import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_PUNCTUATION = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
SPLITS = {
    "llama3": _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}{1,3}" + _PUNCTUATION + _SPACES,
    "qwen": _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}" + _PUNCTUATION + _SPACES,
    "tekken": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
    ),
    "thousands": r"\d{1,3}(?=(?:\d{3})*(?!\d))|\D+",
}
FAMILIES = [*SPLITS, "gpt2", "sentencepiece", "prepend", "stripping", "unigram", "wordpiece"]

# What texts are made of: every kind of character that some tokenizer treats differently.
UNITS = [
    *"aabeAB  \n\n\t\r/!'s017中文ʰé\u0301\u0316\u0323🦊\u1100\u1161\x02\x04\ufdfa▁",
    *["the", " the", "ab", "e\u0301", " \n", "<s>", "</s>", "<left>", "<right>", "<|im_end|>"],
]


def random_text(rng, num_parts, longest_run):
    """Return a text of single units, runs of one unit, and runs of a few."""
    parts = []
    for _ in range(num_parts):
        units = rng.choices(UNITS, k=rng.choice([1, 1, 1, 2, 3]))
        count = rng.choice([1, 1, 2, rng.randint(1, longest_run)])
        is_periodic = rng.random() < 0.7
        parts += units * count if is_periodic else rng.choices(units, k=count)
    return "".join(parts)


@cache
def trained(family):
    """Return a `tokenizers.Tokenizer` of one of the `FAMILIES`."""
    # It learns from unsplit text, so that a wrong word boundary changes the tokens.
    if family in ("sentencepiece", "prepend", "stripping"):
        tokenizer = _sentencepiece()
    elif family in ("unigram", "wordpiece"):
        return _not_bpe(family)
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        _train(tokenizer, trainers.BpeTrainer, initial_alphabet=pre.ByteLevel.alphabet())

    if family in SPLITS:
        split = pre.Split(Regex(SPLITS[family]), "isolated")
        tokenizer.pre_tokenizer = pre.Sequence([split, tokenizer.pre_tokenizer])
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    if family == "gpt2":
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=True)
    if family == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = None
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_end|>"])
    if family == "stripping":
        left = AddedToken("<left>", lstrip=True, normalized=False)
        tokenizer.add_tokens([left, AddedToken("<right>", rstrip=True, normalized=False)])
    return tokenizer


def _sentencepiece():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    _train(
        tokenizer, trainers.BpeTrainer, special_tokens=["<unk>", *byte_tokens], limit_alphabet=24
    )
    plain = Tokenizer(tokenizer.model)  # In this one, the bytes are not added tokens.
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    plain.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return plain


def _not_bpe(family):
    if family == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        _train(tokenizer, trainers.UnigramTrainer, unk_token="<unk>", special_tokens=["<unk>"])
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        _train(tokenizer, trainers.WordPieceTrainer, special_tokens=["<unk>"])
    return tokenizer


def _train(tokenizer, trainer_class, **settings):
    if trainer_class is trainers.BpeTrainer:
        settings["max_token_length"] = 16
    rng = random.Random(0)
    texts = [random_text(rng, 6, 8) for _ in range(600)]
    trainer = trainer_class(vocab_size=900, show_progress=False, **settings)
    tokenizer.train_from_iterator(texts, trainer)
