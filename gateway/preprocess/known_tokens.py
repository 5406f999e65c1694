"""Reuses the token ids of a program's previous call in its next prompt.

A model may write a text in other tokens than the tokenizer would. Using the tokenizer's would miss
the prefix cache from there on, and show the model tokens that it did not write.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.preprocess.tokenizing.encoder import MEMORY_PER_TOKENIZED_BYTE
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import shared_length

_BATCH_TOKENS = 4096
_MEMORY_PER_TOKEN = 32  # for its offset, and the lists that it is copied to
_MEMORY_PER_BYTE = 2


def keep_known(known_ids: Sequence[int], fresh_ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Return token ids that spell the same text as `fresh_ids`, but reuse `known_ids`.

    `fresh_ids` are the tokenizer's encoding of the prompt, and `known_ids` are the tokens of the
    program's previous call. The result begins with as many of the known ids as possible.
    """
    num_shared = shared_length(list(known_ids[: len(fresh_ids)]), fresh_ids)
    if num_shared == len(known_ids):
        return fresh_ids
    batches = _spellings(fresh_ids, num_shared, tokenizer)
    num_bytes = sum(sum(map(len, batch)) for batch in batches)
    num_tokens = len(fresh_ids) + min(len(known_ids), num_shared + num_bytes)
    with holding(_MEMORY_PER_TOKEN * num_tokens + _MEMORY_PER_BYTE * num_bytes, "its known tokens"):
        return _splice(known_ids, fresh_ids, num_shared, tokenizer)


def _splice(
    known_ids: Sequence[int], fresh_ids: list[int], num_shared: int, tokenizer: Tokenizer
) -> list[int]:
    """Go from the known ids over to the fresh ones, as late after `num_shared` as that can be."""
    # From here on, offsets are into `data`: the bytes that follow the shared tokens.
    data = b"".join(map(b"".join, _spellings(fresh_ids, num_shared, tokenizer)))
    fresh_offsets = array("Q", [0])
    for batch in _spellings(fresh_ids, num_shared, tokenizer):
        _add_offsets(fresh_offsets, batch)
    known_offsets = _matching_offsets(_spellings(known_ids, num_shared, tokenizer), data)

    for num_known in reversed(range(1, len(known_offsets))):
        checkpoint()
        known_end = known_offsets[num_known]
        if not _begins_character(data, known_end):
            continue
        # The fresh tokens can take over only where a character begins.
        num_replaced = bisect_left(fresh_offsets, known_end)
        while not _begins_character(data, fresh_offsets[num_replaced]):
            checkpoint()
            num_replaced += 1
        # What is left of the fresh tokens that straddle the end of the known ones.
        gap = data[known_end : fresh_offsets[num_replaced]]
        last_replaced = fresh_ids[num_shared + num_replaced - 1]
        splits_special_token = gap and not tokenizer.token_bytes(last_replaced)
        if not splits_special_token:
            with holding(MEMORY_PER_TOKENIZED_BYTE * len(gap), "its known tokens"):
                gap_ids = tokenizer.encode_fragment(gap.decode()) if gap else []
            kept_ids = known_ids[: num_shared + num_known]
            return [*kept_ids, *gap_ids, *fresh_ids[num_shared + num_replaced :]]
    return fresh_ids


def _spellings(token_ids: Sequence[int], start: int, tokenizer: Tokenizer) -> Iterator[list[bytes]]:
    """Yield the bytes of each token from `start` on, in batches."""
    for first in range(start, len(token_ids), _BATCH_TOKENS):
        checkpoint()
        yield list(map(tokenizer.spelling, token_ids[first : first + _BATCH_TOKENS]))


def _add_offsets(offsets: "array[int]", spellings: list[bytes]) -> None:
    """Append the offset at which each of these tokens ends."""
    offsets.extend(islice(accumulate(map(len, spellings), initial=offsets[-1]), 1, None))


def _matching_offsets(batches: Iterator[list[bytes]], data: bytes) -> "array[int]":
    """Return 0, followed by the offset in `data` at which each token ends.

    The list stops at the first token that is empty or does not match the next bytes of `data`.
    """
    offsets = array("Q", [0])
    for batch in batches:
        if all(batch) and data.startswith(b"".join(batch), offsets[-1]):
            _add_offsets(offsets, batch)
            continue
        for spelling in batch:
            if not spelling or not data.startswith(spelling, offsets[-1]):
                return offsets
            _add_offsets(offsets, [spelling])
    return offsets


def _begins_character(data: bytes, offset: int) -> bool:
    """Return whether UTF-8 `data` can be cut at this offset without splitting a character."""
    return offset == len(data) or data[offset] & 0xC0 != 0x80
