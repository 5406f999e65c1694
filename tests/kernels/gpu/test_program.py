"""Graph padding, buffer reuse and carried tokens. Without a GPU, only the capture is left out."""

import math
from functools import cache, partial

import pytest
import torch

from splitserve.engine.runner import to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.kernels.gpu.program import graph_sizes
from splitserve.kernels.interface import Limits
from splitserve.models.decoder import Decoder, pool_shape
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import RandomWeights
from splitserve.models.spec import ModelSpec
from tests.support.gpu import gpu, needs_gpu
from tests.support.kernels import GREEDY

SPEC = ModelSpec(300, 128, 96, 4, 2, 64, 64, 1e-5, 1e4, None, (None, 5), *[False] * 5)


def build(backend, graphs, pages=8):
    kernels = gpu(backend)
    decoder = Decoder(Loader(SPEC, RandomWeights(torch.float16, torch.device("cpu")), kernels), 64)
    pool = kernels.pool(pool_shape(SPEC, pages, 16), torch.float16)
    program = kernels.compile(partial(decoder.forward, pool), Limits(64, 4, 64))
    if graphs:
        program.capture_graphs()
    pool.fill_(math.nan)

    def run(slices, previous=None):
        previous = previous and torch.tensor(previous, dtype=torch.int32, device=pool.device)
        return program(to_batch(slices), previous).to("cpu", torch.float32, copy=True)

    return run, pool


def steps(run, pages):
    """Prompts, then decode batches that shrink and grow through the same buffers."""
    lengths = [3, 5, 7, 2]
    logits = [run([Slice([9] * n, 0, [pages[i]], GREEDY) for i, n in enumerate(lengths)])]
    for batch in ([0, 1, 2, 3], [2, 0, 3], [1], [3, 1, 0]):
        logits.append(run([Slice([i], lengths[i], [pages[i]], GREEDY) for i in batch]))
        lengths = [length + (i in batch) for i, length in enumerate(lengths)]
    return logits


def checked(run):
    run([Slice([9] * 15, 0, [1], None)])
    return run([Slice([4, 5, 6], 15, [1, 2], GREEDY, drafted=2), Slice([7], 0, [3], GREEDY)])


@cache
def eagerly(work, *args):
    return work(build("triton", graphs=False)[0], *args)


def test_graph_sizes_end_at_the_limit():
    assert [graph_sizes(most) for most in (1, 3, 8)] == [[1], [1, 2, 3], [1, 2, 4, 8]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_graphs_match_eager_and_padding_stores_nothing(backend):
    run, pool = build(backend, graphs=True)
    expected = eagerly(steps, (1, 2, 3, 4))
    torch.testing.assert_close(steps(run, [1, 2, 3, 4]), expected, atol=2e-2, rtol=0)
    assert pool[0].isnan().all()


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_drafts_are_checked_by_a_graph(backend):
    expected = eagerly(checked)
    torch.testing.assert_close(checked(build(backend, graphs=True)[0]), expected, atol=2e-2, rtol=0)


def test_a_carried_token_is_taken_from_the_step_before():
    run, _ = build("triton", graphs=True)
    known = run([Slice([token], 0, [token], GREEDY) for token in (5, 6)])
    carried = run([Slice([0], 0, [1], GREEDY, carry=2), Slice([6], 0, [2], GREEDY)], [1, 3, 5])
    assert torch.equal(carried, known)


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_pages_beyond_32_bit_offsets(backend):
    pages = 2**32 // math.prod(pool_shape(SPEC, 1, 16)) + 8  # 8 GiB
    run, pool = build(backend, graphs=True, pages=pages)
    expected = eagerly(steps, (1, 2, 3, 4))
    far = [1, pages // 2, pages - 2, pages - 1]
    torch.testing.assert_close(steps(run, far), expected, atol=2e-2, rtol=0)
    assert not pool[pages - 1, :, :, :, 0].isnan().any()
