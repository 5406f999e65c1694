"""Converts the public gRPC messages to the gateway's own types, and back."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from splitserve.gateway import budget
from splitserve.gateway.api.reply_work import in_batches
from splitserve.gateway.pipeline import GenerationJob
from splitserve.gateway.preprocess.preprocessor import Prompt, PromptInput
from splitserve.gateway.schema.base import MAX_TOKEN_IDS, invalid, parse
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.images import ImageSource, with_images
from splitserve.gateway.schema.options import Options
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, ScoredToken
from splitserve.request import MAX_CHOICES

_BYTES_PER_LISTED_ID = 40


def read_options(request: pb.GenerateRequest) -> Options:
    """Check a gRPC request's generation options, and return them.

    The fields have the same names as in the HTTP API, so one schema checks both.
    """
    return parse(Options, _to_json(request, exclude=("prompt", "prompts")))


def read_job(request: pb.GenerateRequest) -> GenerationJob:
    """Return the job for a `Generate` call."""
    if request.prompts and request.HasField("prompt"):
        raise invalid("prompts", "cannot be combined with prompt")
    if len(request.prompts) > MAX_CHOICES:
        raise invalid("prompts", f"there are more than {MAX_CHOICES}")
    prompts = [read_prompt(prompt) for prompt in request.prompts or [request.prompt]]
    options = read_options(request)
    return GenerationJob(inputs=[PromptInput(prompt, options) for prompt in prompts])


def read_prompt(prompt: pb.Prompt) -> Prompt:
    """Return a prompt's text, its token ids or its conversation."""
    kind = prompt.WhichOneof("kind")
    if prompt.image_urls and kind != "text":
        raise invalid("image_urls", "needs a prompt of text. A message has its images in parts")
    match kind:
        case "text":
            urls = enumerate(prompt.image_urls)
            images = (ImageSource(url, f"image_urls.{index}") for index, url in urls)
            return with_images(prompt.text, images)
        case "tokens":
            _check_length(prompt.tokens.ids)
            return array("I", prompt.tokens.ids)  # A call may have 33 million, over its prompts.
        case "messages":
            return _read_conversation(prompt.messages)
    raise invalid("prompt", "give text, messages or tokens")


def read_token_ids(token_ids: Sequence[int]) -> list[int]:
    """Copy a repeated field of token ids to a list. Refuse the request if there are too many."""
    _check_length(token_ids)
    budget.charge(_BYTES_PER_LISTED_ID * len(token_ids), "its tokens")
    return list(token_ids)


def write_chunk(chunk: Chunk) -> bytes:
    """Return the encoded `GenerateResponse` for one chunk of a reply."""
    return b"".join(part.SerializeToString() for part in response_parts(chunk))


def response_parts(chunk: Chunk) -> Iterator[pb.GenerateResponse]:
    """Yield small messages that together are the response for a chunk.

    When encoded messages are joined, protobuf reads them as one, with their lists joined too.
    """
    response = pb.GenerateResponse(
        choice=chunk.choice,
        text=chunk.text,
        reasoning=chunk.reasoning,
        tool_calls=[vars(call) for call in chunk.tool_calls],
        tokens=map(_write_token, chunk.tokens),
        echo=pb.Echo(text=chunk.echo.text) if chunk.echo else None,
    )
    if finish := chunk.finish:
        fields: Any = {**asdict(finish), "reason": f"FINISH_REASON_{finish.reason.upper()}"}
        response.finish.CopyFrom(pb.Finish(**fields))
    yield response
    for tokens in in_batches(chunk.echo.tokens if chunk.echo else ()):
        yield pb.GenerateResponse(echo=pb.Echo(tokens=map(_write_token, tokens)))


def _check_length(token_ids: Sequence[int]) -> None:
    budget.checkpoint()
    if len(token_ids) > MAX_TOKEN_IDS:
        raise invalid("tokens", f"there are more than {MAX_TOKEN_IDS}")


def _read_conversation(messages: pb.Messages) -> Conversation:
    fields = _to_json(messages, exclude=("tool_name",))
    fields["messages"] = list(map(_with_content, fields.get("messages", [])))
    if messages.HasField("tool_name"):
        fields["tool_choice"] = {"type": "function", "function": {"name": messages.tool_name}}
    return parse(Conversation, fields)


def _with_content(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message with its `content` and its `parts` as the HTTP API has them."""
    # In protobuf an empty content cannot be told from a missing one, which the schema refuses.
    content = message.get("content", "")
    if parts := message.pop("parts", None):
        parts = [{"text": content}, *parts] if content else parts
        content = [{"type": next(iter(part), None), **part} for part in parts]
    return message | {"content": content}


def _write_token(token: ScoredToken) -> pb.ScoredToken:
    top = map(vars, token.top)
    return pb.ScoredToken(token_id=token.token_id, logprob=token.logprob, data=token.data, top=top)


def _to_json(value: Any, exclude: tuple[str, ...] = ()) -> Any:
    """Convert a protobuf value to plain dicts and lists, with only the fields that are set."""
    budget.checkpoint()
    if isinstance(value, Message):
        return {
            field.name: _to_json(field_value)
            for field, field_value in value.ListFields()
            if field.name not in exclude
        }
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "keys"):  # This is a map field.
        return dict(value)
    return [_to_json(item) for item in value]
