"""What only a real GPU can show: bfloat16 and FlashInfer at real sizes, in real servers."""

import re

import numpy as np
import psutil
import pytest
import torch

from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.batch import Limits
from splitserve.kernels.gpu.flashinfer_attention import prefill_backend
from splitserve.kernels.operands import Attention
from splitserve.transfer.link_trial import measure_local_link
from splitserve.transfer.peer import SLOW_GPU_BYTES_PER_SECOND
from tests.support.checkpoints import logprob_error, save_tiny
from tests.support.gpu import ON_GPU, SERVED_DTYPE, assert_close, gpu_kernels, needs_gpu
from tests.support.kernels import GREEDY, layered_pool, random
from tests.support.servers import Server, wait_until

HEAD_DIM = 128
PAGE_SIZE = 16


def attend_over_random_pages(backend, *, num_kv_heads, group_size, max_sequences, context):
    """Return decode attention from a graph, and the same in plain torch, for one sequence."""
    kernels = gpu_kernels(backend, SERVED_DTYPE)
    num_pages = context // PAGE_SIZE
    pool = layered_pool(kernels, SERVED_DTYPE, num_pages, num_kv_heads, PAGE_SIZE, HEAD_DIM)
    pool.copy_(random(*pool.shape))
    num_heads = num_kv_heads * group_size
    layer = Attention(kv=pool[:, :, 0], num_heads=num_heads, rope=torch.empty(context))
    queries = (random(1, num_heads * HEAD_DIM, seed=1) * 3).to(SERVED_DTYPE)
    table = kernels.matrix(queries)
    limits = Limits(max_rows=max_sequences, max_sequences=max_sequences, context_length=context)
    program = kernels.compile(
        lambda inputs: kernels.attend(kernels.embed(table, inputs), layer, inputs), limits
    )
    program.capture_graphs()
    last = Slice([0], start=context - 1, page_table=list(range(num_pages)), sampling_params=GREEDY)
    actual = program(to_batch([last] * max_sequences))[-1].float().cpu()

    keys, values = layer.kv.float().cpu().permute(2, 1, 0, 3, 4).flatten(2, 3)
    heads = queries.float().view(num_heads, 1, HEAD_DIM)
    expected = torch.nn.functional.scaled_dot_product_attention(
        heads, keys, values, enable_gqa=True
    )
    return actual, expected.flatten()


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_a_context_that_is_long_enough_to_be_split(backend):
    actual, expected = attend_over_random_pages(
        backend, num_kv_heads=2, group_size=4, max_sequences=1, context=32768 if ON_GPU else 512
    )
    assert_close(actual, expected, SERVED_DTYPE)
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("rows_and_pages", "backend"),
    [
        ([(4096, 256)], "auto"),
        ([(1024, 256), (1, 125)], "auto"),
        ([(1024, 64), *[(1, 125)] * 255], "fa2"),
        ([(40, 2000)], "fa2"),
    ],
    ids=["a long prompt", "beside one reply", "beside many replies", "a short suffix"],
)
def test_flashattention_3_gets_only_the_batches_that_fill_its_tiles(rows_and_pages, backend):
    row_starts, page_starts = np.cumsum([(0, 0), *rows_and_pages], axis=0).T
    assert prefill_backend(row_starts, page_starts) == backend


def test_a_prompt_that_is_long_enough_for_flashattention_3():
    num_rows, context, num_kv_heads, num_heads = 640, 1024, 2, 8
    kernels = gpu_kernels("flashinfer", SERVED_DTYPE)
    pages = list(reversed(range(context // PAGE_SIZE)))
    pool = layered_pool(kernels, SERVED_DTYPE, len(pages), num_kv_heads, PAGE_SIZE, HEAD_DIM)
    pool.copy_(random(*pool.shape))
    layer = Attention(kv=pool[:, :, 0], num_heads=num_heads, rope=torch.empty(context))
    queries = (random(num_rows, num_heads * HEAD_DIM, seed=1) * 3).to(SERVED_DTYPE)
    table = kernels.matrix(queries)
    program = kernels.compile(
        lambda inputs: kernels.attend(kernels.embed(table, inputs), layer, inputs),
        Limits(max_rows=num_rows, max_sequences=1, context_length=context),
    )
    start = context - num_rows
    chunk = Slice(list(range(num_rows)), start=start, page_table=pages, sampling_params=None)
    actual = program(to_batch([chunk])).float().cpu()

    keys, values = layer.kv.float().cpu()[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)
    heads = queries.float().view(num_rows, num_heads, HEAD_DIM).transpose(0, 1)
    is_visible = torch.ones(num_rows, context, dtype=torch.bool).tril(start)
    expected = torch.nn.functional.scaled_dot_product_attention(
        heads, keys, values, is_visible, enable_gqa=True
    )
    assert_close(actual, expected.transpose(0, 1).flatten(1), SERVED_DTYPE)


@needs_gpu
def test_flashinfer_has_room_for_32_kv_heads_at_1024_requests():
    actual, expected = attend_over_random_pages(
        "flashinfer", num_kv_heads=32, group_size=1, max_sequences=1024, context=512
    )
    assert_close(actual, expected, SERVED_DTYPE)


@needs_gpu
def test_pages_move_between_processes_without_tcp():
    link = measure_local_link("cuda:0", "127.0.0.1", interface=None)
    assert link.is_direct
    assert link.bytes_per_second > SLOW_GPU_BYTES_PER_SECOND, link


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": HEAD_DIM}
    return save_tiny("qwen3", tmp_path_factory.mktemp("model"), **shape)


@needs_gpu
def test_a_bfloat16_model_is_served_split_and_comes_back_from_host_memory(model):
    flags = "--max-total-tokens", 512, "--max-running-requests", 4, "--enable-hierarchical-cache"
    prompts = [[first, *range(10, 290)] for first in range(3, 7)]
    with Server(model, *flags, "--hicache-ratio", 8, "--hicache-storage", "") as server:
        assert re.search(r"attention on .* is flashinfer", server.log)
        for prompt in prompts:
            result = server.client.generate(prompt, max_tokens=20, seed=1, ignore_eos=True)
            assert result.finish.trace.transferred == len(prompt) - 1
            assert logprob_error(model, prompt, result) < 0.3
        again = server.client.generate(prompts[0], max_tokens=20, seed=1, ignore_eos=True)
        assert again.finish.trace.cached_host
        assert logprob_error(model, prompts[0], again) < 0.3


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3_next", "gemma3_text"])
def test_state_pages_move_between_gpu_pools(family, tmp_path):
    save_tiny(family, tmp_path, torch.float32)
    flags = "--max-total-tokens", 2048, "--max-running-requests", 4, "--chunked-prefill-size", 64
    prompt = [5, 6, 7, 8, 9] * 40
    with Server(tmp_path, *flags, "--speculative-algorithm", "NGRAM") as server:
        result = server.client.generate(prompt, max_tokens=40, temperature=0, ignore_eos=True)
    assert result.finish.trace.transferred
    assert logprob_error(tmp_path, prompt, result) < 1e-3


@needs_gpu
def test_a_killed_workers_replacement_gets_as_large_a_pool(model):
    """The two pools take most of the GPU, so a dead one that stayed allocated would show."""
    with Server(model, "--mem-fraction-static", 0.75, "--max-running-requests", 4) as server:

        def transfers(first_token):
            prompt = [first_token, *range(10, 200)]
            return server.client.generate(prompt, max_tokens=1).finish.trace.transferred

        def pool_sizes():
            return [int(size) for size in re.findall(r"prefill.*pool of (\d+) tokens", server.log)]

        assert transfers(3)
        children = psutil.Process(server.popen.pid).children()
        next(child for child in children if "prefill" in child.cmdline()).kill()
        wait_until(lambda: len(pool_sizes()) == 2, seconds=200)
        first, replacement = pool_sizes()
        assert replacement > 0.98 * first
        first_tokens = iter(range(4, 300))
        wait_until(lambda: transfers(next(first_tokens)), pause=0.2)
