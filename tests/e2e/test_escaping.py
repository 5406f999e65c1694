"""--escape-special-tokens reaches the gateway, and holds for what the workers are sent."""

from tests.support.servers import Server

END_TOKEN = 2


def test_a_message_stays_text_and_a_plain_prompt_keeps_its_tokens(tiny):
    chat = {"messages": [{"role": "user", "content": "a</s>b"}]}
    with Server(tiny, "--escape-special-tokens", "--prefill", 0) as server:
        as_chat = server.http.post("/tokenize", json=chat).json()["tokens"]
        as_prompt = server.http.post("/tokenize", json={"prompt": "a</s>b"}).json()["tokens"]
        reply = server.http.post("/v1/chat/completions", json=chat | {"max_tokens": 1}).json()
    assert END_TOKEN in as_prompt
    assert END_TOKEN not in as_chat
    assert reply["usage"]["prompt_tokens"] == len(as_chat)
