"""Runs rendering and tokenizing in threads, so that the event loop goes on relaying tokens."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitserve.gateway.preprocess.preprocessor import Prompt
from splitserve.gateway.preprocess.programs import MESSAGE_OVERHEAD_CHARACTERS, ProgramPrompt
from splitserve.gateway.schema.conversation import Conversation

T = TypeVar("T")

_LARGE_PROMPT_CHARACTERS = 100_000
# A large prompt may take seconds and a gigabyte, so few run at once, and no small one waits.
_LARGE_PROMPT_EXECUTOR = ThreadPoolExecutor(max_workers=2, thread_name_prefix="large prompts")


async def run_in_thread(function: Callable[[], T], prompts: Sequence[Prompt]) -> T:
    """Call `function`, which works on these prompts, in a thread.

    Large prompts have a small thread pool of their own, so that they do not hold up the others.
    """
    is_large = sum(map(_size, prompts)) > _LARGE_PROMPT_CHARACTERS
    executor = _LARGE_PROMPT_EXECUTOR if is_large else None
    return await asyncio.get_running_loop().run_in_executor(executor, function)


def _size(prompt: Prompt) -> int:
    """Return a prompt's approximate number of characters, or its number of token ids."""
    if isinstance(prompt, Conversation):
        return sum(
            MESSAGE_OVERHEAD_CHARACTERS + len(message.content) for message in prompt.messages
        )
    if isinstance(prompt, ProgramPrompt):
        return prompt.estimated_characters
    return len(prompt)
