"""A real model that sees, split, against transformers."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import transformers

from tests.support.prompts import answer
from tests.support.servers import Server, wait_until
from tests.support.vision import SMOLVLM, largest_error, sign, user

GREEDY = {"max_tokens": 12, "temperature": 0}
QUESTION = "What word is written in the picture?"
PICTURE = sign("HARBOUR", (640, 200))  # It becomes two tiles, and a third of the whole.


@pytest.fixture(scope="module")
def server():
    smaller = '{"size": {"longest_edge": 1024}}'
    with Server(SMOLVLM, "--kv-cache-dtype", "float32", "--mm-processor-kwargs", smaller) as server:
        yield server


def test_it_reads_a_word_with_the_logprobs_of_transformers(server):
    reply = server.client.generate(user(PICTURE, QUESTION), **GREEDY)
    trace = reply.finish.trace
    assert "HARBOUR" in reply.text.upper()
    assert (trace.image_tokens, trace.transferred) == (3 * 64, reply.finish.prompt_tokens - 1)
    assert 0 < trace.encode_ms < trace.prefill_ms

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[PICTURE], return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    assert server.client.tokenize(user(PICTURE, QUESTION)) == prompt
    assert answer(server.client.generate(text, image_data=PICTURE, **GREEDY)) == answer(reply)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        tokens = torch.tensor([[*prompt, *reply.token_ids]])
        logits = model(input_ids=tokens, pixel_values=inputs["pixel_values"]).logits[0]
    assert largest_error(logits.log_softmax(dim=-1), reply) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_that_dies_while_an_image_is_encoded_changes_nothing(server, role):
    def num_encoded():
        return server.workers("prefill")[0]["totals"]["encoded_tokens"]

    expected = answer(server.client.generate(user(PICTURE, QUESTION), **GREEDY))
    server.wait_until_pages_move()
    before = num_encoded()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(
            server.client.generate, user(PICTURE, QUESTION), cache_salt=role, **GREEDY
        )
        wait_until(lambda: num_encoded() > before)
        psutil.Process(server.workers(role)[0]["pid"]).send_signal(signal.SIGKILL)
        assert answer(reply.result()) == expected
