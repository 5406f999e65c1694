"""An LLM server that splits prefill from decode.

The names in `__all__` are its whole Python API:

- `Client` calls a running server, and `Engine` starts a private one. Both give `Completion`s, or
  `Chunk`s when streaming, and raise subclasses of `SplitserveError`.
- `function`, `gen`, `select` and the chat roles write programs of several model calls, as in
  SGLang's frontend language. They run on an `Engine`, a `RuntimeEndpoint` or `OpenAI`.

The modules directly in this package hold only plain values and entry points. Each folder's
`__init__` says what belongs in that folder.
"""

from splitserve.client import ChatOptions, Client, GenerateOptions, Message, ModelInfo
from splitserve.embedded import Engine
from splitserve.errors import (
    AuthenticationError,
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SplitserveError,
    StartupError,
    UnavailableError,
)
from splitserve.lang.backend import flush_cache, get_server_info, set_default_backend
from splitserve.lang.choices import (
    greedy_token_selection,
    token_length_normalized,
    unconditional_likelihood_normalized,
)
from splitserve.lang.expressions import (
    assistant,
    assistant_begin,
    assistant_end,
    gen,
    gen_int,
    gen_string,
    image,
    select,
    system,
    system_begin,
    system_end,
    user,
    user_begin,
    user_end,
    video,
)
from splitserve.lang.function import Function, function
from splitserve.lang.gateway_backend import RuntimeEndpoint
from splitserve.lang.openai_backend import OpenAI
from splitserve.lang.state import ProgramState, ProgramStateGroup
from splitserve.reply import Candidate, Chunk, Completion, Echo, Finish, ScoredToken, ToolCall
from splitserve.request import Trace

Runtime = Engine  # SGLang's programs know it by this name.

__all__ = [
    "AuthenticationError",
    "Candidate",
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineError",
    "Echo",
    "Engine",
    "Finish",
    "Function",
    "GenerateOptions",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "OpenAI",
    "OverloadedError",
    "ProgramState",
    "ProgramStateGroup",
    "Runtime",
    "RuntimeEndpoint",
    "ScoredToken",
    "SplitserveError",
    "StartupError",
    "ToolCall",
    "Trace",
    "UnavailableError",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "flush_cache",
    "function",
    "gen",
    "gen_int",
    "gen_string",
    "get_server_info",
    "greedy_token_selection",
    "image",
    "select",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
    "user_begin",
    "user_end",
    "video",
]
