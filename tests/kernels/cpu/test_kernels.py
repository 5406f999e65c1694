"""The CPU back end against the reference, and against itself under any batching."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.cpu.bundles import Bundles
from splitserve.kernels.cpu.op import OP, Kind
from splitserve.kernels.cpu.tape import count_tasks
from splitserve.kernels.cpu.thread_pool import NUM_TASKS, new_board
from splitserve.kernels.operands import Attention, Norm
from splitserve.kernels.reference import ReferenceKernels
from splitserve.system.cores import Cores
from tests.support.kernels import (
    ATTENTION_PARAMETERS,
    LIMITS,
    ROWS,
    attention,
    cpu,
    elementwise_functions,
    layered_pool,
    on_rows,
    random,
)


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 101), (576, 192)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear(depth, width, dtype):
    table = random(ROWS, depth).to(dtype)
    weight = random(width, depth, seed=1).to(dtype)

    def product(kernels, rows):
        packed = kernels.matrix(weight)
        bias = kernels.constant(random(width, seed=2))
        return on_rows(kernels, table, lambda x: kernels.linear(x, packed, bias), rows)

    whole = product(cpu(3), range(ROWS))
    torch.testing.assert_close(whole, product(ReferenceKernels(), range(ROWS)), atol=2e-4, rtol=0)
    single_thread = cpu(1)
    for num_rows in (*range(1, 14), 97):
        assert torch.equal(product(single_thread, range(5, 5 + num_rows)), whole[5 : 5 + num_rows])


@pytest.mark.parametrize("width", [6, 74, 576])
def test_norm_and_silu(width):
    table = (random(20, width) * torch.logspace(-3, 2.5, 20)[:, None]).bfloat16()

    def results(kernels):
        norm = Norm(kernels.constant(random(width, seed=1)), eps=1e-5)

        def norm_twice(x):
            normed, residual = kernels.add_rms_norm(x, residual=None, norm=norm)
            return kernels.add_rms_norm(normed, residual, norm)

        functions = [
            lambda x: norm_twice(x)[0],
            lambda x: norm_twice(x)[1],
            *elementwise_functions(kernels),
        ]
        return [on_rows(kernels, table, function, range(20)) for function in functions]

    torch.testing.assert_close(results(cpu(2)), results(ReferenceKernels()))


ATTENTION_CASES = [
    (1, 64, 16, None),
    (3, 64, 16, 40),
    (4, 128, 32, None),
    (7, 24, 1, 5),
    (3, 80, 24, 17),
    (32, 8, 5, None),
]


@pytest.mark.parametrize(ATTENTION_PARAMETERS, ATTENTION_CASES)
def test_attention_matches_the_reference(group, head_dim, page_size, window):
    def ragged_steps(kernels):
        run = attention(kernels, group, head_dim, page_size, window, kv_dtype=torch.float32)
        first = run((0, 0, 131), (1, 0, 16), (2, 0, 1))
        second = run((2, 1, 70), (0, 131, 132), (1, 16, 33))
        return first, second

    actual = ragged_steps(cpu(2))
    torch.testing.assert_close(actual, ragged_steps(ReferenceKernels()), atol=5e-5, rtol=0)


@pytest.mark.parametrize(ATTENTION_PARAMETERS, ATTENTION_CASES)
def test_attention_ignores_chunks_neighbours_and_page_size(group, head_dim, page_size, window):
    run = attention(cpu(1), group, head_dim, page_size=16, window=window, kv_dtype=torch.float16)
    whole = run((0, 0, 150))
    for chunk_size in (1, 7, 64):
        run = attention(cpu(2), group, head_dim, page_size, window, kv_dtype=torch.float16)
        outputs = []
        for start in range(0, 150, chunk_size):
            with_neighbour = run((1, 0, 3), (0, start, min(150, start + chunk_size)))
            outputs.append(with_neighbour[3:])
        assert torch.equal(torch.cat(outputs), whole)


@pytest.mark.parametrize(ATTENTION_PARAMETERS, [*ATTENTION_CASES, (2, 64, 8, 140)])
def test_sharing_a_prefix_changes_no_bit(group, head_dim, page_size, window):
    run = attention(cpu(1), group, head_dim, page_size, window, kv_dtype=torch.float16)
    shared = (0, 120 // page_size, 100 // page_size)
    for sequence, num_shared_pages in enumerate(shared):
        run((sequence, num_shared_pages * page_size, 150), shared=shared)
    for chunks in (
        [(0, 149, 150), (1, 130, 131), (2, 101, 102)],
        [(2, 110, 113), (0, 135, 137), (1, 121, 124)],
        [(1, 120, 137), (0, 129, 130), (2, 128, 130)],
    ):
        alone = torch.cat([run(chunk, shared=shared) for chunk in chunks])
        assert torch.equal(run(*chunks, shared=shared), alone)


def test_rows_are_bundled_with_those_that_share_most_of_their_context():
    document = list(range(10))
    other_document = list(range(20, 30))
    page_tables = (
        [*document, 40],
        [*other_document, 41],
        [*document[:7], 42, 43],
        [*document[:2], 44],
        [*other_document, 45],
    )
    slices = [
        Slice(tokens=[0] * 2, start=16 * len(pages) - 5, page_table=pages, sampling_params=None)
        for pages in page_tables
    ]
    batch = to_batch(slices)
    tape = np.zeros(1, OP)
    tape["kind"] = Kind.ATTEND
    tape["attention"]["page_size"] = 16
    tape["attention"]["num_heads"] = 9
    tape["attention"]["num_kv_heads"] = 3
    board = new_board(num_stages=1)
    bundles = Bundles.allocate(batch, num_plans=1)
    count_tasks(board, tape, batch, bundles, num_threads=1)
    assert board[0, NUM_TASKS] == 3 * 3
    assert bundles.rows[0, :10].tolist() == [0, 1, 4, 5, 2, 3, 8, 9, 6, 7]
    assert bundles.starts[0, :4].tolist() == [0, 4, 8, 10]
    assert bundles.shared_lengths[0, :3].tolist() == [112, 160, 0]


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_values_are_rounded_as_torch_rounds_them(kv_dtype):
    """A token that attends only to itself gets its own value back from the pool."""
    kernels = cpu(1)
    scale = kernels.matrix(torch.eye(192, dtype=torch.bfloat16) * 1.3359375)
    table = (random(ROWS, 192) * torch.logspace(-9, 6, ROWS)[:, None]).bfloat16()
    table[:, :128] = 0
    packed = kernels.matrix(table)
    pool = layered_pool(kernels, kv_dtype, ROWS, num_kv_heads=1, page_size=1, head_dim=64)
    layer = Attention(kv=pool[:, :, 0], num_heads=1, rope=kernels.constant(torch.ones(1, 64)))

    def forward(inputs):
        qkv = kernels.linear(kernels.embed(packed, inputs), scale)
        return kernels.attend(kernels.rope_and_store(qkv, layer, inputs), layer, inputs)

    slices = [
        Slice(tokens=[row], start=0, page_table=[row], sampling_params=None) for row in range(ROWS)
    ]
    largest = torch.finfo(kv_dtype).max
    expected = (table[:, 128:].float() * 1.3359375).clamp(-largest, largest).to(kv_dtype)
    assert torch.equal(kernels.compile(forward, LIMITS)(to_batch(slices)), expected.float())


def test_a_batch_over_the_limits_never_reaches_the_kernels():
    with pytest.raises(ValueError, match="exceeds"):
        on_rows(cpu(1), random(4, 4).bfloat16(), lambda x: x, [0] * (LIMITS.max_rows + 1))


def test_helper_threads_may_lose_their_cores_at_any_moment():
    cores = Cores(range(4))
    done = threading.Event()

    def take_cores_back():
        for core in itertools.cycle(range(1, 4)):
            cores.users[core] = 0
            if done.wait(0.0002):
                return

    def attention_on(kernels):
        return attention(
            kernels, group=3, head_dim=64, page_size=16, window=None, kv_dtype=torch.float16
        )

    expected = attention_on(cpu(1))((0, 0, 250))
    run = attention_on(CpuKernels(cores))
    threading.Thread(target=take_cores_back).start()
    try:
        for _ in range(30):
            run((1, 0, 250))
            assert torch.equal(run((0, 0, 250)), expected)
    finally:
        done.set()


def test_python_exits_only_after_a_helper_has_let_go_of_its_job():
    program = """
import threading, time
from splitserve.kernels.cpu.thread_pool import ThreadPool
from splitserve.system.cores import Cores

def job(thread_index, permit):
    if thread_index:
        threading.main_thread().join()
        time.sleep(0.2)
        print("finished")

ThreadPool(Cores(range(2))).run(job, max_threads=2)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "finished\n"
