"""An LLM server that splits prefill from decode. These names are its whole Python API."""

from splitserve.client import ChatOptions, Client, GenerateOptions, Message, ModelInfo
from splitserve.errors import InvalidRequestError, NotFoundError, SplitserveError, UnavailableError
from splitserve.reply import Candidate, Chunk, Completion, Echo, Finish, ScoredToken, ToolCall
from splitserve.request import Trace

__all__ = [
    "Candidate",
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "Echo",
    "Finish",
    "GenerateOptions",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "ScoredToken",
    "SplitserveError",
    "ToolCall",
    "Trace",
    "UnavailableError",
]
