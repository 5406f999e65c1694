"""Where prompts are rendered and tokenized, so that no stream and no small prompt waits."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitserve.gateway.preprocess.preprocessor import Prompt
from splitserve.gateway.schema.conversation import Conversation

T = TypeVar("T")

_LARGE_CHARACTERS = 100_000
_FOR_LARGE = ThreadPoolExecutor(2, "large prompts")  # Each may take seconds, and a gigabyte.


async def in_thread(prompts: Sequence[Prompt], function: Callable[..., T], *args: object) -> T:
    threads = _FOR_LARGE if sum(map(_size, prompts)) > _LARGE_CHARACTERS else None
    return await asyncio.get_running_loop().run_in_executor(threads, function, *args)


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Conversation):
        return sum(100 + len(message.content) for message in prompt.messages)
    return len(prompt)
