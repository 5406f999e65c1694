"""The Python client, and all else that a caller's process needs to reach or start a gateway."""

from splitserve.client.client import (
    ChatOptions,
    Client,
    GenerateOptions,
    Message,
    ModelInfo,
    Prompt,
)
from splitserve.reply import Chunk, Completion

__all__ = [
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "GenerateOptions",
    "Message",
    "ModelInfo",
    "Prompt",
]
