import random

_WORDS = (
    "river stone garden window letter market winter doctor candle forest copper island music "
    "carries follows hides breaks warms greets quiet early golden narrow distant the a near"
)


def prose(seed, words):
    """About one token a word."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def answer(completion):
    """What no optimisation may change, to the last bit."""
    return completion.token_ids, completion.logprobs, completion.text
