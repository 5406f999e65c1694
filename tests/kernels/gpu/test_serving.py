"""The whole engine on the GPU back end, split, in real processes."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from splitserve import InvalidRequestError
from splitserve.config import WorkerConfig
from splitserve.engine.startup.loading import load_model
from splitserve.errors import StartupError
from splitserve.request import Request
from tests.support.checkpoints import logprob_error, real_ids, reference_logprobs, save_tiny
from tests.support.engines import generate
from tests.support.gpu import ON_GPU, needs_gpu
from tests.support.kernels import GREEDY
from tests.support.prompts import answer
from tests.support.servers import Server, at_once

SMALL_WORKER_FLAGS = (
    "--max-running-requests",
    4,
    "--chunked-prefill-size",
    24,
    "--poison-freed-pages",
)


def save_config(folder):
    """Save a small model's config, with no weights and no tokenizer."""
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
    )
    config.save_pretrained(folder)
    return folder


def test_a_tiny_model_runs_split_and_gives_the_references_tokens(tmp_path):
    folder = save_tiny("qwen2", tmp_path)
    flags = "--attention-backend", "triton", "--dtype", "float32", "--max-total-tokens", 512
    prompts = [list(range(10, 10 + length)) for length in (30, 17, 2)]
    with Server(folder, *flags, *SMALL_WORKER_FLAGS, "--transfer-timeout", 60) as server:
        generate = partial(
            server.client.generate, max_tokens=5, temperature=0, ignore_eos=True, echo=True
        )
        results = at_once(generate, prompts)
        # Each mask needs the token that the step before is still sampling.
        assert re.fullmatch("(xy|qr)z", generate([5], regex="(xy|qr)z", top_logprobs=2).text)
        server.wait_until_idle()
        assert re.search(r"pages move from \S+ at [\d.]+ GB/s", server.log)
    assert sum(result.finish.trace.transferred for result in results) >= 16
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(folder, [*prompt, *result.token_ids])[len(prompt) - 1 : -1]
        assert list(result.token_ids) == expected[:, : real_ids(folder)].argmax(dim=1).tolist()
        assert logprob_error(folder, prompt, result) < 1e-3


def test_a_head_drafts_as_on_the_cpu(deep, heads):
    common = WorkerConfig(
        str(deep),
        max_total_tokens=256,
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=str(heads.folder / "EAGLE3"),
        speculative_num_steps=2,
        disable_adaptive_speculation=True,
    )
    gpu_config = replace(
        common,
        dtype="float32",
        kv_cache_dtype="float32",
        attention_backend="triton",
        device="cuda" if ON_GPU else "cpu",
        max_running_requests=3,
        disable_cuda_graph=not ON_GPU,
    )
    cpu_config = replace(common, dtype="auto", kv_cache_dtype="auto")
    params = replace(GREEDY, max_tokens=7)
    requests = [Request(prompt=tuple(range(5, 26)), namespace=b"", params=params)]

    def ids_and_accepted_counts(tokens):
        return [(token.id, token.trace.accepted) for token in tokens]

    (actual,) = generate(gpu_config, requests)
    (expected,) = generate(cpu_config, requests)
    assert ids_and_accepted_counts(actual) == ids_and_accepted_counts(expected)
    assert actual[-1].trace.accepted


def test_a_config_alone_serves_token_ids(tmp_path):
    flags = (
        "--load-format",
        "dummy",
        "--max-total-tokens",
        512,
        "--dtype",
        "auto" if ON_GPU else "float16",
    )
    with Server(save_config(tmp_path), *flags, *SMALL_WORKER_FLAGS) as server:
        result = server.client.generate(range(60), max_tokens=40, seed=1, ignore_eos=True)
        assert result.finish.trace.transferred == 59
        assert tuple(map(int, result.text.split())) == result.token_ids
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            server.client.generate("Hello")


def test_tensor_parallel_ranks_carry_tokens_and_a_pipeline_has_graphs(tmp_path):
    if 0 < torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    folder = save_tiny("llama", tmp_path, num_hidden_layers=2)
    flags = "--attention-backend", "triton", "--dtype", "float32", "--max-total-tokens", 512
    ranks = "--decode-tp-size", 2, "--prefill-pp-size", 2, "--transfer-timeout", 60
    prompts = [list(range(10, 10 + length)) for length in (26, 2)]
    with Server(folder, *flags, *ranks, *SMALL_WORKER_FLAGS) as server:
        generate = partial(
            server.client.generate, max_tokens=4, temperature=0, ignore_eos=True, echo=True
        )
        results = at_once(generate, prompts)
    assert results[0].finish.trace.transferred == 25
    for prompt, result in zip(prompts, results, strict=True):
        assert logprob_error(folder, prompt, result) < 1e-3


@needs_gpu
def test_deterministic_answers_survive_splits_batches_and_the_cache(tmp_path):
    folder = save_config(tmp_path)
    flags = folder, "--load-format", "dummy", "--deterministic", "--max-total-tokens", 8192

    def answer_for(server, length):
        result = server.client.generate(range(length), max_tokens=30, seed=length, ignore_eos=True)
        return answer(result)

    lengths = range(1, 300, 19)
    with Server(*flags, "--prefill", 0, "--disable-radix-cache", "--disable-cuda-graph") as server:
        expected = [answer_for(server, length) for length in lengths]
    with Server(*flags, "--chunked-prefill-size", 50, "--max-running-requests", 16) as server:
        for _ in ("cold", "cached"):
            assert at_once(partial(answer_for, server), lengths) == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"deterministic": True}, "does not work with --deterministic"),
        ({}, "head_dim=12" if ON_GPU else "--device cpu"),
    ],
)
def test_flashinfer_is_refused_by_name(tiny, settings, cause):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    common = {"device": device, "attention_backend": "flashinfer", "dtype": "float16"}
    with pytest.raises(StartupError, match=cause):
        load_model(WorkerConfig(str(tiny), **common, **settings))
