"""An LLM server that splits prefill from decode. These names are its whole Python API."""

from splitserve.client import Client, GenerateOptions, Message, ModelInfo
from splitserve.errors import InvalidRequestError, NotFoundError, SplitserveError, UnavailableError
from splitserve.request import Chunk, Completion, Finish, Trace

__all__ = [
    "Chunk",
    "Client",
    "Completion",
    "Finish",
    "GenerateOptions",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "SplitserveError",
    "Trace",
    "UnavailableError",
]
