"""An LLM server that splits prefill from decode. These names are its whole Python API."""

from splitserve.client import ChatOptions, Client, GenerateOptions, Message, ModelInfo
from splitserve.errors import (
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.reply import Candidate, Chunk, Completion, Echo, Finish, ScoredToken, ToolCall
from splitserve.request import Trace

__all__ = [
    "AuthenticationError",
    "Candidate",
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineError",
    "Echo",
    "Finish",
    "GenerateOptions",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "OverloadedError",
    "ScoredToken",
    "SplitserveError",
    "ToolCall",
    "Trace",
    "UnavailableError",
]
