"""The Python client, and all else that a caller's process needs to reach or start a gateway.

`client` has the public `Client`. It sends over a `connection`, and `messages` converts its
arguments and results, with `fields` and `images`. `http` calls the few routes that gRPC lacks, and
`local_server` starts the private server of an `Engine` or a batch, with flags that `serve_flags`
writes. Nothing here imports torch.
"""

from splitserve.client.client import (
    ChatOptions,
    Client,
    GenerateOptions,
    Message,
    ModelInfo,
    Prompt,
)
from splitserve.client.images import image_url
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
    "image_url",
]
