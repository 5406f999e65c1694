"""Each family's tower and decoder against transformers, with two images of different shapes."""

import pytest

from tests.support.prompts import answer
from tests.support.servers import Server, at_once
from tests.support.speeds import by_speed
from tests.support.vision import SEEING, largest_error, noise, reference_logprobs, save_seeing, user

SAMPLED = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
PICTURES = [noise(70, 41), noise(30, 66, seed=1)]
# Ranks, drafts and chunks that end within images.
FLAGS = {
    "qwen3_vl": ("--chunked-prefill-size", 23, "--speculative-algorithm", "NGRAM"),
    "qwen3_vl_moe": ("--chunked-prefill-size", 40, "--tp-size", 2, "--ep-size", 2),
    "qwen3_5": ("--chunked-prefill-size", 23, "--tp-size", 2),
    "gemma3": ("--chunked-prefill-size", 23),
    "gemma4": ("--chunked-prefill-size", 40, "--pp-size", 2),
    "gemma4_small": ("--chunked-prefill-size", 23),
    "idefics3": ("--chunked-prefill-size", 7),
    "smolvlm": (),
}


@pytest.mark.parametrize(
    "family",
    by_speed(
        SEEING,
        quick=("gemma3",),
        thorough=("qwen3_vl", "qwen3_5", "gemma4", "gemma4_small", "smolvlm"),
    ),
)
def test_two_images_match_transformers_and_no_cache_changes_the_answer(family, tmp_path):
    folder = save_seeing(family, tmp_path)
    first, second = PICTURES
    questions = [user("look at", first, "and at", second, text) for text in ("which?", "or not")]
    with Server(folder, "--kv-cache-dtype", "float32", *FLAGS[family]) as server:

        def generate(prompt, **options):
            return server.client.generate(prompt, **SAMPLED | options)

        together = at_once(generate, questions)
        for question, reply in zip(questions, together, strict=True):
            tokens = [*server.client.tokenize(question), *reply.token_ids]
            assert largest_error(reference_logprobs(family, folder, tokens, PICTURES), reply) < 1e-3
        cold = generate(questions[1], cache_salt="alone")
        assert cold.finish.trace.transferred == cold.finish.prompt_tokens - 1
        assert answer(cold) == answer(together[1]) == answer(generate(questions[1]))

        # A follow-up turn, and then another image after the first one.
        later = [*questions[0], {"role": "assistant", "content": "it"}, *user("more")]
        for prompt, pictures in (
            (later, PICTURES),
            (user("look at", first, first, "?"), [first] * 2),
        ):
            reply = generate(prompt)
            tokens = [*server.client.tokenize(prompt), *reply.token_ids]
            assert largest_error(reference_logprobs(family, folder, tokens, pictures), reply) < 1e-3
            assert reply.finish.trace.encode_ms == 0
            assert answer(reply) == answer(generate(prompt, cache_salt="cold"))
        server.wait_until_idle()
