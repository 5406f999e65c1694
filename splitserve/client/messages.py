"""Converts the client's arguments to gRPC requests, and gRPC responses to chunks."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from splitserve.client.fields import set_field
from splitserve.client.images import image_url
from splitserve.errors import InvalidRequestError
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Candidate, Chunk, Echo, Finish, ScoredToken, ToolCall
from splitserve.request import Trace

# These options belong to each prompt of messages, and all others to the request.
_CHAT_FIELDS = {field.name for field in pb.Messages.DESCRIPTOR.fields}
# For these, one string stands for a list of one.
_STRING_LIST_FIELDS = {"stop", "stop_regex"}


def write_request(prompts: list[Any], options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Return the request that generates from these prompts, given `GenerateOptions` and `n`."""
    request = pb.GenerateRequest(prompts=[write_prompt(prompt, options) for prompt in prompts])
    # On the wire an empty list is the same as none, so the gateway could not refuse it.
    if options.get("choices") is not None and not options["choices"]:
        raise InvalidRequestError("choices: must not be empty", "choices")
    for name, value in options.items():
        if name in _STRING_LIST_FIELDS and isinstance(value, str):
            value = [value]
        if name not in _CHAT_FIELDS and name != "image_data":
            set_field(request, name, value)
    return request


def write_prompt(prompt: Any, options: Mapping[str, Any]) -> pb.Prompt:
    """Convert a prompt of text, messages or token ids to its gRPC message.

    Any `ChatOptions` among `options` go into that message too, and so does `image_data`.
    """
    message = _write_content(prompt)
    if (images := options.get("image_data")) is not None:
        listed = images if isinstance(images, list | tuple) else [images]
        message.image_urls.extend(map(image_url, listed))
    for name in sorted(_CHAT_FIELDS.intersection(options)):
        value = options[name]
        if value is None:
            continue
        if not message.HasField("messages"):
            raise InvalidRequestError(f"{name}: needs a prompt of messages", name)
        match name, value:
            case "tool_choice", {"function": {"name": tool_name}}:
                set_field(message.messages, "tool_name", tool_name)
            case _:
                set_field(message.messages, name, value)
    return message


def read_chunk(response: pb.GenerateResponse) -> Chunk:
    """Return the chunk that one response of a stream carries."""
    echo = None
    if response.HasField("echo"):
        echo = Echo(text=response.echo.text, tokens=tuple(map(_read_token, response.echo.tokens)))
    return Chunk(
        choice=response.choice,
        echo=echo,
        text=response.text,
        reasoning=response.reasoning,
        tool_calls=tuple(
            ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            for call in response.tool_calls
        ),
        tokens=tuple(map(_read_token, response.tokens)),
        finish=_read_finish(response.finish) if response.HasField("finish") else None,
    )


def _write_content(prompt: Any) -> pb.Prompt:
    message = pb.Prompt()
    if isinstance(prompt, str):
        set_field(message, "text", prompt, label="prompt")
        return message
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        reason = "must be text, a list of messages or a list of token ids"
        raise InvalidRequestError(f"prompt: {reason}", "prompt")
    items = list(prompt)
    if any(isinstance(item, Mapping) for item in items):
        set_field(message.messages, "messages", list(map(_with_parts, items)), label="prompt")
    else:
        message.tokens.SetInParent()  # An empty list is still a prompt of tokens.
        set_field(message.tokens, "ids", items, label="prompt")
    return message


def _with_parts(message: Any) -> Any:
    """Return a message with any list of OpenAI's content parts as gRPC has it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    return {**message, "content": None, "parts": list(map(_write_part, message["content"]))}


def _write_part(part: object) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"image_url": url}
    reason = f"a part of a message is of type text or image_url, not {reprlib.repr(part)}"
    raise InvalidRequestError(f"prompt: {reason}", "prompt")


def _read_finish(finish: pb.Finish) -> Finish:
    reason: Any = pb.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()
    return Finish(
        reason=reason,
        prompt_tokens=finish.prompt_tokens,
        completion_tokens=finish.completion_tokens,
        trace=Trace.read(finish.trace),
        matched_stop=finish.matched_stop or None,
    )


def _read_token(token: pb.ScoredToken) -> ScoredToken:
    return ScoredToken(
        token_id=token.token_id,
        logprob=token.logprob if token.HasField("logprob") else None,
        data=token.data,
        top=tuple(Candidate(top.token_id, top.logprob, top.data) for top in token.top),
    )
