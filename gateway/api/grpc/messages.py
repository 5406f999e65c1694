"""The public gRPC messages, to the gateway's own types and back."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from splitserve.gateway.pipeline import GenerationJob
from splitserve.gateway.preprocess.preprocessor import Prompt, PromptInput
from splitserve.gateway.schema.base import MAX_TOKEN_IDS, invalid, parse
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.options import Options
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, ScoredToken


def read_options(request: pb.GenerateRequest) -> Options:
    """Fields have the names that they have over HTTP, and one model checks both."""
    return parse(Options, _plain(request, without=("prompt", "prompts")))


def read_work(request: pb.GenerateRequest) -> GenerationJob:
    if request.prompts and request.HasField("prompt"):
        raise invalid("prompts", "cannot be combined with prompt")
    prompts = list(map(read_prompt, request.prompts or [request.prompt]))
    options = read_options(request)
    return GenerationJob([PromptInput(prompt, options) for prompt in prompts])


def read_prompt(prompt: pb.Prompt) -> Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "tokens":
            return read_ids(prompt.tokens.ids)
        case "messages":
            return _read_conversation(prompt.messages)
    raise invalid("prompt", "give text, messages or tokens")


def read_ids(ids: Sequence[int]) -> list[int]:
    if len(ids) > MAX_TOKEN_IDS:
        raise invalid("tokens", f"there are more than {MAX_TOKEN_IDS}")
    return list(ids)


def write_chunk(chunk: Chunk) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        choice=chunk.choice,
        text=chunk.text,
        reasoning=chunk.reasoning,
        tool_calls=[vars(call) for call in chunk.tool_calls],
        tokens=map(_write_token, chunk.tokens),
    )
    if echo := chunk.echo:
        response.echo.CopyFrom(pb.Echo(text=echo.text, tokens=map(_write_token, echo.tokens)))
    if finish := chunk.finish:
        fields: Any = {**asdict(finish), "reason": f"FINISH_REASON_{finish.reason.upper()}"}
        response.finish.CopyFrom(pb.Finish(**fields))
    return response


def _read_conversation(messages: pb.Messages) -> Conversation:
    fields = _plain(messages, without=("tool_name",))
    fields["messages"] = [{"content": "", **each} for each in fields.get("messages", [])]
    if messages.HasField("tool_name"):
        fields["tool_choice"] = {"type": "function", "function": {"name": messages.tool_name}}
    return parse(Conversation, fields)


def _write_token(token: ScoredToken) -> pb.ScoredToken:
    top = map(vars, token.top)
    return pb.ScoredToken(token_id=token.token_id, logprob=token.logprob, data=token.data, top=top)


def _plain(value: Any, without: tuple[str, ...] = ()) -> Any:
    """The fields that are set, as JSON would give them."""
    if isinstance(value, Message):
        return {f.name: _plain(own) for f, own in value.ListFields() if f.name not in without}
    if isinstance(value, str | int | float):
        return value
    return dict(value) if hasattr(value, "keys") else list(map(_plain, value))
