"""Real replies have the shapes that the OpenAPI document gives them."""

from tests.support.openapi import check_reply

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40}
TOOL = {"name": "look", "parameters": {"type": "object", "additionalProperties": False}}
POSTS = [
    ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}),
    ("/generate", {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 2}}),
    ("/v1/chat/completions", CHAT | {"max_tokens": 2, "logprobs": True, "top_logprobs": 2}),
    (
        "/v1/chat/completions",
        CHAT | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
    ),
    ("/v1/completions", {"prompt": "Hi you", "max_tokens": 2, "logprobs": 1, "echo": True}),
    ("/v1/completions", {"prompt": "Hi", "temperature": -1}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
    ("/v1/messages", CHAT | {"max_tokens": 2}),
    ("/v1/messages", {"max_tokens": -2}),
    ("/v1/messages/count_tokens", {"messages": CHAT["messages"]}),
    ("/tokenize", {"prompt": "Hi"}),
    ("/detokenize", {"tokens": [5, 6]}),
    ("/abort_request", {"rid": "none"}),
    ("/set_role", {"worker": "none", "role": "decode"}),
    ("/flush_cache", {}),
]


def test_replies_match_their_schemas(split):
    document = split.http.get("/openapi.json").json()
    replies = [split.http.post(path, json=body) for path, body in POSTS]
    for path, methods in document["paths"].items():
        if "get" in methods and "{" not in path and path != "/metrics":
            replies.append(split.http.get(path))
    assert sum(reply.is_error for reply in replies) == 3
    for reply in replies:
        check_reply(document, reply)
