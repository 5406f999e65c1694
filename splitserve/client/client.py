"""A typed client for a gateway's gRPC API."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Required, Self, TypeAlias, TypedDict, TypeVar, Unpack

from splitserve.client.connection import Connection, Tls
from splitserve.client.fields import set_field
from splitserve.client.images import Image
from splitserve.client.messages import read_chunk, write_prompt, write_request
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, collect

_T = TypeVar("_T")


class Message(TypedDict, total=False):
    """One message of a conversation, as in OpenAI's chat API."""

    role: Required[str]
    content: str | list[dict[str, Any]] | None
    name: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]
    tool_call_id: str


Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


class ChatOptions(TypedDict, total=False):
    """The options that decide how the chat template renders a prompt of messages."""

    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: dict[str, Any] | None
    reasoning_effort: str | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


class GenerateOptions(ChatOptions, total=False):
    """The options of a generation. One that is absent or None takes the model's default."""

    model: str | None  # The name of a LoRA adapter.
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
    priority: int | None
    top_logprobs: int | None
    echo: bool | None
    json_schema: dict[str, Any] | str | None
    regex: str | None
    ebnf: str | None
    choices: Sequence[str] | None
    # For a prompt of text: an image for each of the model's placeholders in it.
    image_data: "Image | Sequence[Image] | None"


class _PoolingOptions(TypedDict, total=False):
    model: str | None  # The name of a LoRA adapter.
    truncate_prompt_tokens: int | None
    cache_salt: str | None


class EmbedOptions(_PoolingOptions, total=False):
    """The options of `Client.embed`, which mean what they mean in /v1/embeddings."""

    dimensions: int | None
    prompt_name: str | None


class RerankOptions(_PoolingOptions, total=False):
    """The options of `Client.rerank`, which mean what they mean in /v1/rerank."""

    top_n: int | None
    instruction: str | None
    max_tokens_per_doc: int | None


@dataclass(frozen=True)
class ModelInfo:
    """What a server says of the model that it serves."""

    name: str
    max_length: int  # The most tokens of a prompt and its reply together.
    vocabulary_size: int
    end_token_ids: tuple[int, ...]
    adapters: tuple[str, ...] = ()  # The names of the loaded LoRA adapters.


class Client:
    """A client of a running server. Threads may share one.

    A prompt is text, a list of chat messages or a list of token ids. A call that fails raises a
    `SplitserveError`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:30001",
        *,
        api_key: str | None = None,
        tls: Tls = False,
        timeout: float | None = None,
    ) -> None:
        """Prepare to call the gateway's gRPC port at `address`. The first call connects.

        The address may also be the gateway's HTTP URL, with or without `/v1`.
        `tls` is true to trust the system's certificate authorities, or the file of one to trust.
        `timeout` limits each call, in seconds.
        """
        self._connection = Connection(address=address, api_key=api_key, tls=tls, timeout=timeout)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Return one completion of a prompt."""
        if "n" in options:
            raise TypeError("generate gives one completion: for n, use generate_many")
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], n: int = 1, **options: Unpack[GenerateOptions]
    ) -> list[Completion]:
        """Return `n` completions of the first prompt, then `n` of the second, and so on."""
        if isinstance(prompts, str):
            raise TypeError("generate_many takes a list of prompts")
        return collect(self._stream(write_request(list(prompts), {**options, "n": n})))

    def stream(
        self, prompt: Prompt, n: int = 1, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk]:
        """Yield the reply as it comes. Closing or dropping the generator cancels the request."""
        return self._stream(write_request([prompt], {**options, "n": n}))

    def embed(
        self, inputs: Sequence[str | Sequence[int]], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        """Return an embedding model's vector for each text, or for each list of token ids."""
        if isinstance(inputs, str):
            raise TypeError("embed takes a list of inputs")
        prompts = [write_prompt(item, {}) for item in inputs]
        request = _filled(pb.EmbedRequest(), inputs=prompts, **options)
        return [list(item.values) for item in self._connection.call("Embed", request).embeddings]

    def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> list[tuple[int, float]]:
        """Return the documents' indices and their scores from 0 to 1, the most relevant first."""
        if isinstance(documents, str):
            raise TypeError("rerank takes a list of documents")
        request = _filled(pb.RerankRequest(), query=query, documents=documents, **options)
        results = self._connection.call("Rerank", request).results
        return [(result.index, result.relevance_score) for result in results]

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """Return a prompt's token ids. Messages go through the chat template first."""
        request = pb.TokenizeRequest(prompt=write_prompt(prompt, options))
        return list(self._connection.call("Tokenize", request).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Return the text of these token ids."""
        ids = write_prompt(token_ids, {}).tokens.ids
        request = pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special_tokens)
        return str(self._connection.call("Detokenize", request).text)

    def model_info(self) -> ModelInfo:
        """Return the served model's name, limits and adapters."""
        info = self._connection.call("GetModelInfo", pb.GetModelInfoRequest())
        return ModelInfo(
            name=info.name,
            max_length=info.max_length_tokens,
            vocabulary_size=info.vocabulary_size,
            end_token_ids=tuple(info.end_token_ids),
            adapters=tuple(info.adapters),
        )

    def close(self) -> None:
        """Close the connection. Calls in progress, and later ones, fail."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, request: pb.GenerateRequest) -> Generator[Chunk]:
        call = self._connection.call("Generate", request)
        with closing(self._connection.responses(call)) as responses:
            yield from map(read_chunk, responses)


def _filled(message: _T, **fields: object) -> _T:
    """Return the message with these fields set, or raise an error that names the one at fault."""
    for name, value in fields.items():
        set_field(message, name, value)
    return message
