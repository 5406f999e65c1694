"""Describes real HTTP replies, and metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

_MESSAGES = [{"role": "user", "content": "What is the weather in Paris?"}]
_SHORT = {"max_tokens": 2, "temperature": 0}
_CHAT = {"messages": _MESSAGES, **_SHORT, "logprobs": True, "top_logprobs": 1}
_COMPLETION = {"prompt": "One, two,", **_SHORT, "logprobs": 1, "echo": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_FUNCTION = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
}
_TOOL = {"type": "function", "function": _FUNCTION}
_CALL = {"messages": _MESSAGES, "temperature": 0}
_TOOL_CALL = _CALL | {"tools": [_TOOL], "tool_choice": _TOOL}
_FUNCTION_CALL = _CALL | {"functions": [_FUNCTION], "function_call": {"name": "weather"}}
_GENERATE = {
    "text": "One, two,",
    "sampling_params": {"max_new_tokens": 2, "temperature": 0},
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 1,
    "return_text_in_logprobs": True,
}
_BATCH = {"text": ["One, two,"], "sampling_params": {"temperature": 0, "stop": ","}}

# Each is "METHOD PATH" and an optional note, with its body.
_REQUESTS = {
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/chat/completions (streamed)": _CHAT | _STREAM,
    "POST /v1/chat/completions (tool call)": _TOOL_CALL,
    "POST /v1/chat/completions (streamed tool call)": _TOOL_CALL | _STREAM,
    "POST /v1/chat/completions (function call)": _FUNCTION_CALL,
    "POST /v1/completions": _COMPLETION,
    "POST /v1/completions (streamed)": _COMPLETION | _STREAM,
    "POST /v1/completions (invalid)": _COMPLETION | {"temperature": -1},
    "POST /v1/completions (unknown model)": _COMPLETION | {"model": "absent"},
    "POST /generate": _GENERATE,
    "POST /generate (streamed)": _GENERATE | {"stream": True},
    "POST /generate (batch)": _BATCH,
    "POST /generate (invalid)": {},
    "POST /tokenize": {"prompt": "One"},
    "POST /v1/tokenize": {"messages": _MESSAGES},
    "POST /detokenize": {"tokens": [100]},
    "POST /v1/detokenize": {"tokens": [100]},
    "GET /v1/models": None,
    "GET /v1/models/default": None,
    "GET /model_info": None,
    "GET /get_model_info": None,
    "GET /server_info": None,
    "GET /get_server_info": None,
    "GET /health": None,
    "GET /ready": None,
    "GET /absent": None,
}
# Programs compare these fields with constants, so their values are held and not just their types.
_CONSTANTS = {"object", "role", "type", "finish_reason", "code", "param", "owned_by", "status"}
_HEADERS = "x-request-id", "retry-after", "cache-control", "x-accel-buffering"


def describe_replies(http):
    """Describe the replies of a split server that has a chat model."""
    described = {}
    for name, body in _REQUESTS.items():
        method, path = name.split()[:2]
        described[name] = describe_reply(http.request(method, path, json=body))
    return described


def describe_reply(reply):
    """Give a reply's status and headers, and the type of each field in its body or its events."""
    content_type = reply.headers["content-type"].partition(";")[0]
    described = {"status": reply.status_code, "content type": content_type}
    if headers := [name for name in _HEADERS if name in reply.headers]:
        described["headers"] = headers
    bodies = []
    if content_type == "text/event-stream":
        *events, last = (event.removeprefix("data: ") for event in reply.text.strip().split("\n\n"))
        described["last event"] = last
        bodies = [json.loads(event) for event in events]
    elif content_type == "application/json":
        bodies = [reply.json()]

    fields = {}
    for body in bodies:
        for path, kind in _leaves(body, "body"):
            fields.setdefault(path, set()).add(kind)
    for path, kinds in fields.items():
        # Whether a field is ever null in a stream depends on how its tokens fall into events.
        described[path] = sorted(kinds - {"null"} or kinds)
    return described


def _leaves(value, path):
    if isinstance(value, dict) and value:
        # In a text completion, the keys of top_logprobs are tokens.
        keys_are_data = path.endswith("logprobs.top_logprobs[]")
        for key, member in value.items():
            yield from _leaves(member, f"{path}.{'*' if keys_are_data else key}")
    elif isinstance(value, list) and value:
        for member in value:
            yield from _leaves(member, f"{path}[]")
    elif isinstance(value, str) and path.rpartition(".")[2] in _CONSTANTS:
        yield path, f"={value}"
    else:
        names = {str: "string", bool: "boolean", int: "number", float: "number"}
        names |= {dict: "object", list: "array", type(None): "null"}
        yield path, names[type(value)]


def describe_metrics(http):
    """Give the type of each series at `/metrics`, and the values of each of its labels."""
    described = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            if sample.name.endswith("_created"):  # prometheus_client adds these by itself.
                continue
            series = described.setdefault(sample.name, {"type": family.type})
            for label, value in sample.labels.items():
                values = series.setdefault(label, [])
                if label != "worker" and value not in values:  # An address differs in each run.
                    values.append(value)
    return described
