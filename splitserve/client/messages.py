"""The client's arguments to gRPC messages, and responses to chunks."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from splitserve.errors import InvalidRequestError
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Candidate, Chunk, Echo, Finish, ScoredToken, ToolCall
from splitserve.request import Trace

_CHAT_FIELDS = {field.name for field in pb.Messages.DESCRIPTOR.fields}
# A protobuf Struct would lose the order of a schema's properties, so these travel as text.
_JSON_FIELDS = {"json_schema", "chat_template_kwargs", "parameters", "arguments"}
_LISTS = {"stop", "stop_regex"}  # One string stands for a list of one.


def write_request(prompts: list[Any], options: Mapping[str, Any]) -> pb.GenerateRequest:
    request = pb.GenerateRequest(prompts=[write_prompt(prompt, options) for prompt in prompts])
    if options.get("choices") is not None and not options["choices"]:
        raise InvalidRequestError("choices: must not be empty", "choices")  # It would not be sent.
    for name, value in options.items():
        if name not in _CHAT_FIELDS:
            _set(request, name, [value] if name in _LISTS and isinstance(value, str) else value)
    return request


def write_prompt(prompt: Any, options: Mapping[str, Any]) -> pb.Prompt:
    with _naming("prompt"):
        if isinstance(prompt, bytes | Mapping):
            raise TypeError("must be text, a list of messages or a list of token ids")
        items = [] if isinstance(prompt, str) else list(prompt)
        if isinstance(prompt, str):
            written = pb.Prompt(text=prompt)
        elif any(isinstance(item, Mapping) for item in items):
            written = pb.Prompt(messages=pb.Messages(messages=_with_json_text("", items)))
        else:
            written = pb.Prompt(tokens=pb.Tokens(ids=items))
    for name in sorted(_CHAT_FIELDS.intersection(options)):
        if (value := options[name]) is None:
            continue
        if not written.HasField("messages"):
            raise InvalidRequestError(f"{name}: needs a prompt of messages", name)
        match name, value:
            case "tool_choice", {"function": {"name": tool_name}}:
                _set(written.messages, "tool_name", tool_name)
            case _:
                _set(written.messages, name, value)
    return written


def read_chunk(response: pb.GenerateResponse) -> Chunk:
    echo, finish = None, None
    if response.HasField("echo"):
        echo = Echo(response.echo.text, tuple(map(_read_token, response.echo.tokens)))
    if response.HasField("finish"):
        end = response.finish
        reason: Any = pb.FinishReason.Name(end.reason).removeprefix("FINISH_REASON_").lower()
        counts = end.prompt_tokens, end.completion_tokens
        finish = Finish(reason, *counts, Trace.read(end.trace), end.matched_stop or None)
    return Chunk(
        choice=response.choice,
        echo=echo,
        text=response.text,
        reasoning=response.reasoning,
        tool_calls=tuple(ToolCall(c.index, c.id, c.name, c.arguments) for c in response.tool_calls),
        tokens=tuple(map(_read_token, response.tokens)),
        finish=finish,
    )


def _read_token(token: pb.ScoredToken) -> ScoredToken:
    logprob = token.logprob if token.HasField("logprob") else None
    top = tuple(Candidate(each.token_id, each.logprob, each.data) for each in token.top)
    return ScoredToken(token.token_id, logprob, token.data, top)


def _set(message: Any, name: str, value: object) -> None:
    with _naming(name):
        message.MergeFrom(type(message)(**{name: _with_json_text(name, value)}))


def _with_json_text(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and name in _JSON_FIELDS:
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _with_json_text(key, member) for key, member in value.items()}
    return [_with_json_text("", each) for each in value] if isinstance(value, list) else value


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """protobuf's own errors do not say which field they are about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field}: {error}", field) from error
