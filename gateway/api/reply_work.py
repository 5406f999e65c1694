"""Decides where a chunk is converted for its dialect, so that a large one blocks nobody."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from splitserve.gateway import budget
from splitserve.reply import Chunk

T = TypeVar("T")

_TOKENS_PER_BATCH = 64


async def convert_chunk(convert: Callable[[Chunk], T], chunk: Chunk) -> T:
    """Call `convert`: on the event loop for a few tokens, and in a thread for more or an echo."""
    if chunk.echo or len(chunk.tokens) > _TOKENS_PER_BATCH:
        return await budget.run_in_thread(lambda: convert(chunk))
    return convert(chunk)


def in_batches(tokens: Iterable[T]) -> Iterator[list[T]]:
    """Yield tokens a few at a time, with a checkpoint after each batch."""
    remaining = iter(tokens)
    while batch := list(islice(remaining, _TOKENS_PER_BATCH)):
        yield batch
        budget.checkpoint()
