"""Requests that are cheap to send, and would be costly to serve without the gateway's budget."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import grpc
import orjson

from benchmarks.abuse.client import LEFT, Client, Outcome, request_head
from splitserve.proto.v1 import inference_pb2 as pb

_MEGABYTE = 10**6
_SENTENCE = "the pump in the north cellar was repaired in March and inspected again"


@dataclass(frozen=True, kw_only=True)
class Case:
    """Some requests that are sent together, and how they may end."""

    name: str
    send: Callable[[Client], Awaitable[list[Outcome]]]
    statuses: tuple[int, ...]
    cause: str = ""  # a regex that the message of every refusal must have
    max_cpu_seconds: float = 5.0  # for the gateway's threads
    is_short: bool = True  # It is quick enough for the short run.


CASES: list[Case] = []


def _case(*statuses: int, **fields):
    """Register a function that returns requests, to be sent all at once."""

    def register(make_requests: Callable[[Client], Iterable[Awaitable[Outcome]]]) -> None:
        async def send(client: Client) -> list[Outcome]:
            return await asyncio.gather(*make_requests(client))

        CASES.append(Case(name=make_requests.__name__, send=send, statuses=statuses, **fields))

    return register


def _prose(num_characters: int) -> str:
    words = random.Random(0).choices(_SENTENCE.split(), k=num_characters // 2)
    return " ".join(words)[:num_characters]


def _wrap(field_number: int, data: bytes) -> bytes:
    """Encode bytes as a protobuf field, without building the messages within them."""
    encoded = pb.Prompt(text="a" * len(data)).SerializeToString()
    length = encoded[1 : len(encoded) - len(data)]
    return bytes([field_number << 3 | 2]) + length + data


def _complete(client: Client, patience: float | None = None, **fields) -> Awaitable[Outcome]:
    body = {"prompt": "One", "max_tokens": 1} | fields
    return client.post("/v1/completions", body, patience=patience)


# Connections.


@_case(431, cause="headers")
def endless_headers(client):
    start = b"POST /v1/completions HTTP/1.1\r\n"
    yield client.send_raw(itertools.chain([start], itertools.repeat(b"a: b\r\n" * 20)))
    yield client.send_raw(itertools.chain([start, b"a: "], itertools.repeat(b"b" * 1000)))


@_case(408, cause="headers came too slowly", is_short=False)
def half_request_lines(client):
    return [client.send_raw([b"POST /v1/compl"]) for _ in range(500)]


@_case(429, LEFT, cause="its body")
def unfinished_bodies(client):
    parts = [request_head("/v1/completions", 32 * _MEGABYTE), *[b" " * _MEGABYTE] * 31]
    return [client.send_raw(parts, patience=5) for _ in range(40)]


@_case(408, 429, cause="body", is_short=False)
def abandoned_bodies(client):
    parts = [request_head("/v1/completions", 32 * _MEGABYTE), *[b" " * _MEGABYTE] * 31]
    return [client.send_raw(parts) for _ in range(40)]


@_case(LEFT)
def pipelined_requests(client):
    requests = b"GET /health HTTP/1.1\r\n\r\n" * 10_000
    return [client.send_raw(itertools.repeat(requests), patience=1, read=False) for _ in range(20)]


# Parsing.


@_case(400, 429, cause="messages|overloaded")
def empty_grpc_messages(client):
    request = _wrap(1, _wrap(2, b"\x0a\x00" * 30 * _MEGABYTE))
    return [client.call("Generate", request) for _ in range(2)]


@_case(400, 429, cause="characters|overloaded", max_cpu_seconds=30, is_short=False)
def large_grpc_messages(client):
    request = pb.GenerateRequest(prompt={"text": "a" * 60 * _MEGABYTE}).SerializeToString()
    return [client.call("Generate", request) for _ in range(40)]


@_case(429, cause="(?i)larger than max|decompress", max_cpu_seconds=30, is_short=False)
def compressed_grpc_message(client):
    request = _wrap(1, _wrap(1, bytes(1100 * _MEGABYTE)))
    yield client.call("Generate", request, compression=grpc.Compression.Gzip)


@_case(LEFT)
def silent_grpc_calls(client):
    yield client.open_silent_calls(1000, patience=2)


@_case(400, cause="not a valid")
def malformed_grpc_messages(client):
    for method in ("Generate", "Fork", "Tokenize", "Detokenize", "Render", "Release"):
        yield client.call(method, b"\xff\xff\xff")
    yield client.call("Generate", _wrap(1, _wrap(1, b"\xff")))  # Its text is not UTF-8.


@_case(400, cause="characters|context")
def json_within_a_string(client):
    call = {"function": {"name": "f", "arguments": "[" + "[]," * 10 * _MEGABYTE + "[]]"}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    yield client.call("Generate", pb.GenerateRequest(prompt={"messages": {"messages": messages}}))


@_case(400, 429, cause="context length|overloaded", max_cpu_seconds=60, is_short=False)
def many_json_values(client):
    call = {"function": {"name": "f"}}
    body = orjson.dumps({"messages": [{"role": "assistant", "tool_calls": [call] * 1000}] * 120})
    return [client.post("/v1/chat/completions", body) for _ in range(8)]


# Rendering and tokenizing.


@_case(400, cause="context length", max_cpu_seconds=20)
def large_past_arguments(client):
    call = {"function": {"name": "f", "arguments": _prose(1_300_000)}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "?"}]
    return [client.post("/v1/chat/completions", {"messages": messages}) for _ in range(6)]


@_case(LEFT, 200, 429, cause="CPU", max_cpu_seconds=2)
def tokenize_and_leave(client):
    body = orjson.dumps({"prompt": _prose(_MEGABYTE // 2)})
    return [client.post("/tokenize", body, patience=0.3) for _ in range(40)]


@_case(200, max_cpu_seconds=90, is_short=False)
def tokenize_at_the_limit(client):
    for text in (_prose(8 << 20), "語" * (8 << 20)):
        yield client.post("/tokenize", {"prompt": text})


@_case(200, max_cpu_seconds=20, is_short=False)
def detokenize_at_the_limit(client):
    token_ids = random.Random(0).choices(range(49152), k=1_999_990)
    yield client.post("/detokenize", {"tokens": token_ids})
    yield client.call("Detokenize", pb.DetokenizeRequest(token_ids=token_ids))


@_case(LEFT, max_cpu_seconds=60, is_short=False)
def prompt_tokens_at_the_limit(client):
    rng = random.Random(0)
    request = pb.GenerateRequest(max_tokens=1)
    token_ids = rng.choices(range(300, 16000), k=16_000)
    for number in range(2048):
        request.prompts.add().tokens.ids.extend([number, *token_ids])
    yield client.call("Generate", request, patience=30)


# Stop regexes.


@_case(400, cause="stop_regex")
def nested_repeats_in_stop_regex(client):
    yield _complete(client, stop_regex="(?x)((a{9 9 9}){9 9 9}){9 9 9}")
    yield _complete(client, stop_regex="(?x)((a{9#}\n99}){9#}\n99}){9#}\n99}")


@_case(200, 400, cause="stop_regex", max_cpu_seconds=20)
def backtracking_stop_regex(client):
    fields = {"n": 8, "max_tokens": 30, "ignore_eos": True}
    for pattern in (r"(.|..?)+\x00", r"(?s)((.|..?)+)\1\x00"):
        yield from (_complete(client, stop_regex=pattern, **fields) for _ in range(4))


# Workers.


@_case(200, 400, 429, LEFT, cause="choices|overloaded", max_cpu_seconds=20)
def large_choices_in_forks(client):
    request = pb.ForkRequest(prefix=[{"text": "One"}])
    for number in range(48):
        request.branches.add(options={"choices": [f"{number}" + "\x01" * 250_000], "max_tokens": 1})
    return [client.call("Fork", request, patience=6) for _ in range(4)]


@_case(200, 400, LEFT, cause="choices", max_cpu_seconds=20)
def large_choice_for_many_prompts(client):
    yield _complete(client, patience=4, prompt=["One"] * 2048, choices=["\x01" * 250_000])


@_case(200, 400, cause="grammar.*too many expressions")
def long_forced_text(client):
    yield _complete(client, regex="(a{1000}){1000}", max_tokens=20)


@_case(200, 400, LEFT, cause="grammar", is_short=False)
def slow_grammars(client):
    for number in range(8):
        yield _complete(client, patience=8, regex=f"(a{{1000}}){{{1001 + number}}}")


@_case(200, max_cpu_seconds=200, is_short=False)
def branches_of_a_long_prompt(client):
    request = pb.ForkRequest(prefix=[{"text": " the" * 32_000}])
    for number in range(1024):
        request.branches.add(turns=[{"text": f" {number}"}], options={"max_tokens": 1})
    yield client.call("Fork", request)


@_case(LEFT)
def many_long_choices(client):
    yield _complete(
        client, patience=4, prompt=["One"] * 16, n=128, max_tokens=30_000, min_tokens=30_000
    )


# Replies.


@_case(200, max_cpu_seconds=20, is_short=False)
def cumulative_logprobs(client):
    body = {
        "text": "One",
        "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True},
        "stream": True,
        "return_logprob": True,
        "top_logprobs_num": 20,
    }
    yield client.post("/generate", body)


@_case(200, max_cpu_seconds=200, is_short=False)
def echoes_at_the_limit(client):
    token_ids = random.Random(0).choices(range(49152), k=1550)
    yield _complete(client, prompt=token_ids, n=128, echo=True, logprobs=20)


@_case(LEFT, is_short=False)
def unread_streams(client):
    fields = {"n": 32, "max_tokens": 30_000, "ignore_eos": True, "logprobs": 20, "stream": True}
    body = orjson.dumps({"prompt": "One", **fields})
    parts = [request_head("/v1/completions", len(body)), body]
    return [client.send_raw(parts, patience=30, read=False) for _ in range(4)]
