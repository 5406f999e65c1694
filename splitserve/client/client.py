"""A typed client for a gateway's gRPC API."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Required, Self, TypeAlias, TypedDict, Unpack

from splitserve.client.connection import Connection, Tls
from splitserve.client.messages import read_chunk, write_prompt, write_request
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, collect


class Message(TypedDict, total=False):
    """As in OpenAI's chat API."""

    role: Required[str]
    content: str | None
    name: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]
    tool_call_id: str


Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


class ChatOptions(TypedDict, total=False):
    """How a prompt of messages is rendered."""

    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: dict[str, Any] | None
    reasoning_effort: str | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


class GenerateOptions(ChatOptions, total=False):
    """An option that is absent or None takes the model's default."""

    model: str | None  # an adapter's name
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_regex: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    no_stop_trim: bool | None
    cache_salt: str | None
    top_logprobs: int | None
    echo: bool | None
    json_schema: dict[str, Any] | str | None
    regex: str | None
    ebnf: str | None
    choices: Sequence[str] | None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_length: int
    vocabulary_size: int
    end_token_ids: tuple[int, ...]
    adapters: tuple[str, ...] = ()


class Client:
    """A prompt is text, chat messages or token ids. Threads may share a client."""

    def __init__(
        self,
        address: str = "127.0.0.1:30001",
        *,
        api_key: str | None = None,
        tls: Tls = False,
        timeout: float | None = None,
    ) -> None:
        """`tls` is true, or the file of an authority to trust. `timeout` is for each call."""
        self._connection = Connection(address, api_key, tls, timeout)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        if "n" in options:
            raise TypeError("generate gives one completion: for n, use generate_many")
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> list[Completion]:
        """Prompt after prompt, `n` for each."""
        if isinstance(prompts, str):
            raise TypeError("generate_many takes a list of prompts")
        return collect(self._stream(write_request(list(prompts), {**options, "n": n})))

    def stream(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk]:
        """Closing the generator, or dropping it, cancels the request."""
        return self._stream(write_request([prompt], {**options, "n": n}))

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        request = pb.TokenizeRequest(prompt=write_prompt(prompt, options))
        return list(self._connection.call("Tokenize", request).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        ids = write_prompt(token_ids, {}).tokens.ids
        request = pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special_tokens)
        return str(self._connection.call("Detokenize", request).text)

    def model_info(self) -> ModelInfo:
        info = self._connection.call("GetModelInfo", pb.GetModelInfoRequest())
        ends = tuple(info.end_token_ids)
        return ModelInfo(
            info.name, info.max_length_tokens, info.vocabulary_size, ends, tuple(info.adapters)
        )

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, request: pb.GenerateRequest) -> Generator[Chunk]:
        call = self._connection.call("Generate", request)
        with closing(self._connection.responses(call)) as responses:
            yield from map(read_chunk, responses)
