"""A typed client for a gateway's gRPC API."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypedDict, Unpack

import grpc

from splitserve import network
from splitserve.errors import InvalidRequestError, from_grpc_status
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.request import Chunk, Completion, Finish, Trace, collect


class Message(TypedDict):
    role: str
    content: str


Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


class GenerateOptions(TypedDict, total=False):
    """An option that is absent or None takes the model's default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    cache_salt: str | None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_length: int
    vocabulary_size: int
    end_token_ids: tuple[int, ...]


class Client:
    """A prompt is text, chat messages or token ids. Threads may share a client."""

    def __init__(self, address: str = "127.0.0.1:30001") -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, network.CHANNEL_OPTIONS)
        self._stub = rpc.InferenceServiceStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        return collect(list(self.stream(prompt, **options)))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk]:
        """Closing the generator, or dropping it, cancels the request."""
        fields: dict[str, Any] = dict(options)
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        request = pb.GenerateRequest(prompt=_encode(prompt))
        for name, value in fields.items():
            with _naming(name):
                request.MergeFrom(pb.GenerateRequest(**{name: value}))
        call = self._stub.Generate(request)
        try:
            with self._errors():
                yield from map(_chunk, call)
        finally:
            call.cancel()

    def tokenize(self, prompt: Prompt) -> list[int]:
        with self._errors():
            return list(self._stub.Tokenize(pb.TokenizeRequest(prompt=_encode(prompt))).token_ids)

    def model_info(self) -> ModelInfo:
        with self._errors():
            info = self._stub.GetModelInfo(pb.GetModelInfoRequest())
        ends = tuple(info.end_token_ids)
        return ModelInfo(info.name, info.max_length_tokens, info.vocabulary_size, ends)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                message = f"{self._address} is unavailable: {message}"
            raise from_grpc_status(error.code().name, message) from None


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """protobuf's own errors do not say which field they are about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field}: {error}", field) from error


def _encode(prompt: Any) -> pb.Prompt:
    with _naming("prompt"):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | Mapping):
            raise TypeError("must be text, a list of messages or a list of token ids")
        items = list(prompt)
        if any(isinstance(item, Mapping) for item in items):
            return pb.Prompt(messages=pb.Messages(messages=items))
        return pb.Prompt(tokens=pb.Tokens(ids=items))


def _chunk(response: pb.GenerateResponse) -> Chunk:
    finish = None
    if response.HasField("finish"):
        end = response.finish
        reason: Any = pb.FinishReason.Name(end.reason).removeprefix("FINISH_REASON_").lower()
        finish = Finish(reason, end.prompt_tokens, end.completion_tokens, Trace.read(end.trace))
    return Chunk(response.text, tuple(response.token_ids), tuple(response.logprobs), finish)
