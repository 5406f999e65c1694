"""Seeded prompts, and the part of a completion that tests compare."""

import random

_WORDS = (
    "river stone garden window letter market winter doctor candle forest copper island music "
    "carries follows hides breaks warms greets quiet early golden narrow distant the a near"
)


def prose(seed, words):
    """Return `words` random words, the same ones for the same seed. A word is about one token."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def answer(completion):
    """Return the tokens, logprobs and text, of which no optimisation may change a single bit."""
    return completion.token_ids, completion.logprobs, completion.text
