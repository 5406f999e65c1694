"""The CPU back end against the reference, and against itself under any batching."""

import itertools
import threading

import numpy as np
import pytest
import torch

from splitserve.engine.runner import to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.cpu.bundles import Bundles
from splitserve.kernels.cpu.op import OP, Kind
from splitserve.kernels.cpu.tape import plan_tasks
from splitserve.kernels.cpu.thread_pool import TASKS, new_board
from splitserve.kernels.interface import Attention, Norm, PoolShape
from splitserve.kernels.reference import ReferenceKernels
from splitserve.system.cores import Cores
from tests.support.kernels import LIMITS, ROWS, attention, cpu, on_rows, random


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 101), (576, 192)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear(depth, width, dtype):
    x, weight = random(ROWS, depth).to(dtype), random(width, depth, seed=1).to(dtype)

    def product(kernels, rows):
        packed, bias = kernels.matrix(weight), kernels.constant(random(width, seed=2))
        return on_rows(kernels, x, lambda own: kernels.linear(own, packed, bias), rows)

    whole = product(cpu(3), range(ROWS))
    torch.testing.assert_close(whole, product(ReferenceKernels(), range(ROWS)), atol=2e-4, rtol=0)
    alone = cpu(1)
    for count in (*range(1, 14), 97):
        assert torch.equal(product(alone, range(5, 5 + count)), whole[5 : 5 + count])


@pytest.mark.parametrize("width", [6, 74, 576])
def test_norm_and_silu(width):
    x = (random(20, width) * torch.logspace(-3, 2.5, 20)[:, None]).bfloat16()

    def results(kernels):
        norm = Norm(kernels.constant(random(width, seed=1)), 1e-5)

        def twice(own):
            return kernels.add_rms_norm(*kernels.add_rms_norm(own, None, norm), norm)

        functions = kernels.silu_mul, lambda own: twice(own)[0], lambda own: twice(own)[1]
        return [on_rows(kernels, x, function, range(20)) for function in functions]

    torch.testing.assert_close(results(cpu(2)), results(ReferenceKernels()))


CASES = [
    (1, 64, 16, None),
    (3, 64, 16, 40),
    (4, 128, 32, None),
    (7, 24, 1, 5),
    (3, 80, 24, 17),
    (32, 8, 5, None),
]


@pytest.mark.parametrize(("group", "head_dim", "page_size", "window"), CASES)
def test_attention_matches_the_reference(group, head_dim, page_size, window):
    def ragged(kernels):
        run = attention(kernels, group, head_dim, page_size, window, torch.float32)
        first = run((0, 0, 131), (1, 0, 16), (2, 0, 1))
        return first, run((2, 1, 70), (0, 131, 132), (1, 16, 33))

    torch.testing.assert_close(ragged(cpu(2)), ragged(ReferenceKernels()), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("group", "head_dim", "page_size", "window"), CASES)
def test_attention_ignores_chunks_neighbours_and_page_size(group, head_dim, page_size, window):
    whole = attention(cpu(1), group, head_dim, 16, window, torch.float16)((0, 0, 150))
    for chunk in (1, 7, 64):
        run = attention(cpu(2), group, head_dim, page_size, window, torch.float16)
        parts = [
            run((1, 0, 3), (0, start, min(150, start + chunk)))[3:]
            for start in range(0, 150, chunk)
        ]
        assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize(("group", "head_dim", "page_size", "window"), [*CASES, (2, 64, 8, 140)])
def test_sharing_a_prefix_changes_no_bit(group, head_dim, page_size, window):
    run = attention(cpu(1), group, head_dim, page_size, window, torch.float16)
    shared = 0, 120 // page_size, 100 // page_size
    for who, pages in enumerate(shared):
        run((who, pages * page_size, 150), shared=shared)
    for parts in (
        [(0, 149, 150), (1, 130, 131), (2, 101, 102)],
        [(2, 110, 113), (0, 135, 137), (1, 121, 124)],
        [(1, 120, 137), (0, 129, 130), (2, 128, 130)],
    ):
        alone = torch.cat([run(part, shared=shared) for part in parts])
        assert torch.equal(run(*parts, shared=shared), alone)


def test_rows_are_bundled_with_those_that_share_most_of_their_context():
    document, other = list(range(10)), list(range(20, 30))
    tables = (
        [*document, 40],
        [*other, 41],
        [*document[:7], 42, 43],
        [*document[:2], 44],
        [*other, 45],
    )
    batch = to_batch([Slice([0] * 2, 16 * len(own) - 5, own, None) for own in tables])
    tape = np.zeros(1, OP)
    tape["kind"], tape["attention"][["page_size", "heads", "kv_heads"]] = Kind.ATTEND, (16, 9, 3)
    plan_tasks(board := new_board(1), tape, batch, bundles := Bundles.room_for(batch), 1)
    assert board[0, TASKS] == 3 * 3
    assert bundles.rows[:10].tolist() == [0, 1, 4, 5, 2, 3, 8, 9, 6, 7]
    assert (bundles.starts[:4].tolist(), bundles.shared[:3].tolist()) == (
        [0, 4, 8, 10],
        [112, 160, 0],
    )


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_values_are_rounded_as_torch_rounds_them(kv_dtype):
    """A token that attends only to itself gets its own value back from the pool."""
    kernels = cpu(1)
    scale = kernels.matrix(torch.eye(192, dtype=torch.bfloat16) * 1.3359375)
    table = (random(ROWS, 192) * torch.logspace(-9, 6, ROWS)[:, None]).bfloat16()
    table[:, :128] = 0
    packed, pool = kernels.matrix(table), kernels.pool(PoolShape(ROWS, 1, 1, 2, 1, 64), kv_dtype)
    layer = Attention(pool[:, :, 0], 1, kernels.constant(torch.ones(1, 64)))

    def forward(inputs):
        qkv = kernels.linear(kernels.embed(packed, inputs), scale)
        return kernels.attend(kernels.rope_and_store(qkv, layer, inputs), layer, inputs)

    batch = to_batch([Slice([row], 0, [row], None) for row in range(ROWS)])
    largest = torch.finfo(kv_dtype).max
    expected = (table[:, 128:].float() * 1.3359375).clamp(-largest, largest).to(kv_dtype)
    assert torch.equal(kernels.compile(forward, LIMITS)(batch), expected.float())


def test_a_batch_over_the_limits_never_reaches_the_kernels():
    with pytest.raises(ValueError, match="exceeds"):
        on_rows(cpu(1), random(4, 4).bfloat16(), lambda own: own, [0] * (LIMITS.rows + 1))


def test_helpers_may_lose_their_cores_at_any_moment():
    cores, done = Cores(range(4)), threading.Event()

    def take_cores_back():
        for core in itertools.cycle(range(1, 4)):
            cores.users[core] = 0
            if done.wait(0.0002):
                return

    expected = attention(cpu(1), 3, 64, 16, None, torch.float16)((0, 0, 250))
    run = attention(CpuKernels(cores), 3, 64, 16, None, torch.float16)
    threading.Thread(target=take_cores_back).start()
    try:
        for _ in range(30):
            run((1, 0, 250))
            assert torch.equal(run((0, 0, 250)), expected)
    finally:
        done.set()
