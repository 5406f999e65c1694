"""Requests that put each field of both APIs at and beyond its limit, one field at a time.

The fields come from the server's OpenAPI document and from the proto, so a new one is not missed.
"""

import random
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import orjson
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from benchmarks.abuse.client import Client, Outcome
from splitserve.proto.v1 import inference_pb2 as pb

_PATIENCE_SECONDS = 1.0  # Some of these are valid, and would generate for hours.
_DOCUMENT_BYTES = 256 << 10
# The limits that the OpenAPI document does not give, by the field's name.
_LENGTHS = {
    "prompts": 2048,
    "branches": 2048,
    "prefix": 32768,
    "turns": 32768,
    "program": 128,
    "ids": 2_000_000,
    "token_ids": 2_000_000,
    "known_token_ids": 2_000_000,
}
_DEFAULT_STRING_LENGTH = 1 << 20
_DEFAULT_LIST_LENGTH = 2048
_FILLERS = "a", " ", "\x01", "é", "😀", "(", "\\", '"', "{", "<|im_end|>", "9"
_WRONG_VALUES = [[], {}, "", -1, 1.5, True, [[[]]], {"a": {}}, [None], 2**64 - 1]

# For each kind of message or body, the least that makes it valid.
_CHAT = {"messages": [{"role": "user", "content": "One"}]}
_FUNCTION = {"function": {"name": "f"}}
_HTTP_BASES: dict[str, dict[str, Any]] = {
    "ChatBody": {**_CHAT, "max_tokens": 1},
    "CompletionBody": {"prompt": "One", "max_tokens": 1},
    "GenerateBody": {"text": "One", "sampling_params": {"max_new_tokens": 1}},
    "SamplingParams": {"max_new_tokens": 1},
    "TokenizeText": {"prompt": "One"},
    "TokenizeChat": _CHAT,
    "Detokenize": {"tokens": [1]},
    "LoadAdapter": {"lora_name": "a", "lora_path": "."},
    "UnloadAdapter": {"lora_name": "a"},
    "Message": {"role": "assistant", "content": "One"},
    "PastCall": _FUNCTION,
    "Tool": _FUNCTION,
    "CalledFunction": {"name": "f"},
    "Function": {"name": "f"},
    "ResponseFormat": {"type": "json_schema", "json_schema": {}},
}
_GRPC_BASES = _HTTP_BASES | {
    "GenerateRequest": {"prompt": {"text": "One"}, "max_tokens": 1},
    "Prompt": {"text": "One"},
    "Messages": _CHAT,
    "TokenizeRequest": {"prompt": {"text": "One"}},
    "ForkRequest": {"prefix": [{"text": "One"}], "branches": [{"options": {"max_tokens": 1}}]},
    "Branch": {"options": {"max_tokens": 1}},
    "Retention": {"program": "a"},
}
_INTEGER_RANGES = {
    FieldDescriptor.TYPE_INT32: (-(2**31), 2**31 - 1),
    FieldDescriptor.TYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.TYPE_INT64: (-(2**63), 2**63 - 1),
}

# A value is made only when it is sent, since all of them together would take gigabytes.
_Maker = Callable[[], Any]


class Probe(NamedTuple):
    """One request, and the route and the field that it tries."""

    label: str
    send: Callable[[Client], Awaitable[Outcome]]


def probes(openapi: dict[str, Any], seed: int) -> list[Probe]:
    """Return the probes of every HTTP route and gRPC method."""
    values = _Values(openapi["components"]["schemas"], random.Random(seed))
    found = []
    for path, methods in openapi["paths"].items():
        body = methods.get("post", {}).get("requestBody")
        if body:
            for field, make in values.for_schema(body["content"]["application/json"]["schema"], ""):
                found.append(Probe(f"{path} {field}", partial(_post, path, make)))
    for method in pb.DESCRIPTOR.services_by_name["InferenceService"].methods:
        for field, make in values.for_message(method.input_type):
            message_class = getattr(pb, method.input_type.name)
            send = partial(_call, method.name, message_class, make)
            found.append(Probe(f"{method.name} {field}", send))
    return found


def _post(path: str, make: _Maker, client: Client) -> Awaitable[Outcome]:
    return client.post(path, orjson.dumps(make()), patience=_PATIENCE_SECONDS)


def _call(method: str, message_class: type, make: _Maker, client: Client) -> Awaitable[Outcome]:
    return client.call(method, message_class(**make()), patience=_PATIENCE_SECONDS)


class _Values:
    """Yields extreme values, each with the path of the field that is extreme in it."""

    def __init__(self, schemas: dict[str, Any], rng: random.Random) -> None:
        self._schemas = schemas
        self._rng = rng

    def for_schema(self, schema: dict[str, Any], name: str) -> Iterator[tuple[str, _Maker]]:
        """Yield values for a JSON schema. `name` is that of the field that has it."""
        if "$ref" in schema:
            yield from self._for_object(schema["$ref"].rpartition("/")[2])
        for alternative in schema.get("anyOf", ()):
            yield from self.for_schema(alternative, name)
        match schema.get("type"):
            case "string":
                yield from self._strings(schema.get("maxLength"))
            case "integer" | "number":
                lowest = schema.get("minimum", 0)
                highest = schema.get("maximum", schema.get("exclusiveMaximum", 2**63) - 1)
                highest = min(highest, 2**64 - 2)
                yield from _constants(lowest, max(lowest - 1, -(2**63)), highest, highest + 1)
            case "boolean":
                yield from _constants(True, False)
            case "array":
                item = schema["items"]
                yield from _lists(self._example(item), schema.get("maxItems"))
                for field, make in self.for_schema(item, name):
                    yield field, partial(_in_list, make)
            case "object":
                yield from self._documents(schema.get("maxProperties", 4096))

    def for_message(self, message: Descriptor) -> Iterator[tuple[str, _Maker]]:
        """Yield the keyword arguments of protobuf messages of a type."""
        for field in message.fields:
            base = _GRPC_BASES.get(message.name, {})
            if field.containing_oneof and message.name == "Prompt":
                base = {}
            if field.name == "prompts":
                base = {"max_tokens": 1}
            for path, make in self._for_field(field):
                yield _join(field.name, path), partial(_with_field, base, field.name, make)

    def _for_object(self, name: str) -> Iterator[tuple[str, _Maker]]:
        base = _HTTP_BASES.get(name, {})
        for field, schema in self._schemas[name]["properties"].items():
            wrong_values = _constants(*self._rng.sample(_WRONG_VALUES, 2))
            for path, make in (*self.for_schema(schema, field), *wrong_values):
                yield _join(field, path), partial(_with_field, base, field, make)

    def _for_field(self, field: FieldDescriptor) -> Iterator[tuple[str, _Maker]]:
        if field.message_type and field.message_type.GetOptions().map_entry:
            for length in (4096, 4097):
                yield "", partial(dict.fromkeys, range(length), 1.0)
            return
        example: object = 1
        if field.message_type:
            example = _GRPC_BASES.get(field.message_type.name, {})
            values = self.for_message(field.message_type)
            if field.name == "options":  # A branch's options have no prompt.
                values = _without_prompt(values)
        elif field.type == FieldDescriptor.TYPE_STRING:
            example = "a"
            values = self._strings(self._http_limit(field.name, "maxLength"))
        elif field.type == FieldDescriptor.TYPE_DOUBLE:
            values = _constants(0.0, -1.0, 1e-320, 1e308, float("inf"), float("nan"))
        elif field.type == FieldDescriptor.TYPE_BOOL:
            values = _constants(True)
        else:
            highest = int(self._http_limit(field.name, "maximum") or 1)
            values = _constants(*_INTEGER_RANGES[field.type], highest, highest + 1)
        if not field.is_repeated:
            yield from values
            return
        yield from _lists(example, self._http_limit(field.name, "maxItems"))
        for path, make in values:
            yield path, partial(_in_list, make)

    def _http_limit(self, name: str, keyword: str) -> int | None:
        """Return a limit of the HTTP field that has a gRPC field's name, and so its limits."""
        schemas = [schema.get("properties", {}).get(name, {}) for schema in self._schemas.values()]
        while schemas:
            schema = schemas.pop()
            if keyword in schema:
                return int(schema[keyword])
            schemas += schema.get("anyOf", ())
            if "items" in schema:
                schemas.append(schema["items"])
        is_length = keyword == "maxItems" or name == "program"
        return _LENGTHS.get(name) if is_length else None

    def _example(self, schema: dict[str, Any]) -> object:
        if "$ref" in schema:
            return _HTTP_BASES.get(schema["$ref"].rpartition("/")[2], {})
        return {"integer": 1, "array": [1]}.get(schema.get("type", ""), "a")

    def _strings(self, limit: int | None) -> Iterator[tuple[str, _Maker]]:
        limit = limit or _DEFAULT_STRING_LENGTH
        for length in (limit, limit + 1):
            yield "", partial(_repeat, self._rng.choice(_FILLERS), length)

    def _documents(self, num_entries: int) -> Iterator[tuple[str, _Maker]]:
        for extra in (0, 1):
            yield "", partial(dict.fromkeys, list(map(str, range(num_entries + extra))), 1)
            yield "", partial(_nested, 64 + extra)
            length = _DOCUMENT_BYTES - len('{"title":""}') + extra
            yield "", partial(_with_field, {}, "title", partial(_repeat, "a", length))


def _constants(*values: object) -> Iterator[tuple[str, _Maker]]:
    for value in values:
        yield "", lambda value=value: value


def _lists(item: object, limit: int | None) -> Iterator[tuple[str, _Maker]]:
    limit = limit or _DEFAULT_LIST_LENGTH
    for length in (limit, limit + 1):
        yield "", lambda length=length: [item] * length


def _without_prompt(values: Iterator[tuple[str, _Maker]]) -> Iterator[tuple[str, _Maker]]:
    for path, make in values:
        if not path.startswith("prompt"):
            yield path, lambda make=make: make() | {"prompt": None}


def _repeat(filler: str, length: int) -> str:
    return (filler * length)[:length]


def _nested(depth: int) -> dict[str, Any]:
    return {"items": _nested(depth - 1)} if depth > 1 else {}


def _in_list(make: _Maker) -> list[Any]:
    return [make()]


def _with_field(base: dict[str, Any], name: str, make: _Maker) -> dict[str, Any]:
    return base | {name: make()}


def _join(name: str, path: str) -> str:
    return f"{name}.{path}" if path else name
