"""The vision towers, M-RoPE, DeepStack and two-way attention on the GPU back end."""

import pytest

from tests.support.servers import Server
from tests.support.speeds import by_speed
from tests.support.vision import largest_error, noise, reference_logprobs, save_seeing, user

FAMILIES = "qwen3_vl", "gemma3", "gemma4", "gemma4_small", "qwen3_5", "idefics3"


@pytest.mark.parametrize("family", by_speed(FAMILIES, thorough=["qwen3_vl"]))
def test_two_images_match_transformers(family, tmp_path):
    folder = save_seeing(family, tmp_path)
    pictures = [noise(40, 17), noise(16, 40, seed=1)]
    question = user(pictures[0], "and", pictures[1], "which?")
    flags = ["--attention-backend", "triton", "--dtype", "float32", "--prefill", 0]
    flags += ["--max-running-requests", 2, "--chunked-prefill-size", 64, "--max-total-tokens", 512]
    with Server(folder, *flags) as server:
        reply = server.client.generate(question, max_tokens=2, seed=1, ignore_eos=True)
        tokens = [*server.client.tokenize(question), *reply.token_ids]
    assert largest_error(reference_logprobs(family, folder, tokens, pictures), reply) < 1e-3
