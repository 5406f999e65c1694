"""Graph padding, buffer reuse and carried tokens. Without a GPU, only the capture is left out."""

import math
from functools import cache, partial

import pytest
import torch

from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.batch import Limits
from splitserve.kernels.gpu.program import graph_sizes
from splitserve.models.config import spec_of
from splitserve.models.decoder import Decoder
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import RandomWeights
from splitserve.models.page_layout import PageLayout
from tests.support.gpu import ON_GPU, SERVED_DTYPE, gpu_kernels, needs_gpu
from tests.support.kernels import GREEDY

CONFIG = {
    "model_type": "qwen2",
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128 if ON_GPU else 64,
    "use_sliding_window": True,
    "sliding_window": 5,
    "max_window_layers": 1,
}
SPEC = spec_of(CONFIG, path=None)
PAGE_SIZE = 16
TOLERANCE = 0.12 if ON_GPU else 0.02  # of a logit, which bfloat16 rounds more
LIMITS = Limits(max_rows=64, max_sequences=4, context_length=64)


def build(backend, graphs, num_pages=8):
    """Return a function from slices to logits, and its pool, which starts out as NaN."""
    kernels = gpu_kernels(backend, SERVED_DTYPE)
    weights = RandomWeights(SERVED_DTYPE, torch.device("cpu"))
    loader = Loader(spec=SPEC, weights=weights, kernels=kernels, context=LIMITS.context_length)
    decoder = Decoder(loader, PageLayout(SPEC, PAGE_SIZE, SERVED_DTYPE))
    pools = decoder.layout.allocate(kernels, num_pages)
    pool = pools.pages
    program = kernels.compile(partial(decoder.forward, pools), LIMITS)
    if graphs:
        program.capture_graphs()
    pool.fill_(math.nan)

    def run(slices, previous=None):
        if previous is not None:
            previous = torch.tensor(previous, dtype=torch.int32, device=pool.device)
        return program(to_batch(slices), previous).to("cpu", torch.float32, copy=True)

    return run, pool


def prefill_and_decode(run, pages):
    """Run prompts, and then decode batches that shrink and grow through the same buffers."""
    lengths = [3, 5, 7, 2]
    prompts = [
        Slice([9] * length, start=0, page_table=[page], sampling_params=GREEDY)
        for length, page in zip(lengths, pages, strict=True)
    ]
    logits = [run(prompts)]
    for sequences in ([0, 1, 2, 3], [2, 0, 3], [1], [3, 1, 0]):
        slices = [
            Slice(
                [sequence],
                start=lengths[sequence],
                page_table=[pages[sequence]],
                sampling_params=GREEDY,
            )
            for sequence in sequences
        ]
        logits.append(run(slices))
        for sequence in sequences:
            lengths[sequence] += 1
    return logits


def verify_drafts(run):
    """Run two draft tokens that cross a page boundary, beside a plain decode row."""
    run([Slice([9] * 15, start=0, page_table=[1], sampling_params=None)])
    with_drafts = Slice(
        [4, 5, 6], start=15, page_table=[1, 2], sampling_params=GREEDY, num_draft_tokens=2
    )
    plain = Slice([7], start=0, page_table=[3], sampling_params=GREEDY)
    return run([with_drafts, plain])


@cache
def eager_logits(steps, *args):
    run, _ = build("triton", graphs=False)
    return steps(run, *args)


def test_graph_sizes_end_at_the_limit():
    assert [graph_sizes(max_size) for max_size in (1, 3, 8)] == [[1], [1, 2, 3], [1, 2, 4, 8]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_graphs_match_eager_and_padding_stores_nothing(backend):
    run, pool = build(backend, graphs=True)
    expected = eager_logits(prefill_and_decode, (1, 2, 3, 4))
    torch.testing.assert_close(
        prefill_and_decode(run, [1, 2, 3, 4]), expected, atol=TOLERANCE, rtol=0
    )
    assert pool[0].isnan().all()


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_drafts_are_verified_by_a_graph(backend):
    expected = eager_logits(verify_drafts)
    run, _ = build(backend, graphs=True)
    torch.testing.assert_close(verify_drafts(run), expected, atol=TOLERANCE, rtol=0)


def test_a_carried_token_is_taken_from_the_step_before():
    run, _ = build("triton", graphs=True)
    expected = run(
        [Slice([token], start=0, page_table=[token], sampling_params=GREEDY) for token in (5, 6)]
    )
    carried = Slice([0], start=0, page_table=[1], sampling_params=GREEDY, carried_from=2)
    known = Slice([6], start=0, page_table=[2], sampling_params=GREEDY)
    assert torch.equal(run([carried, known], previous=[1, 3, 5]), expected)


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_pages_beyond_32_bit_offsets(backend):
    page_bytes = PageLayout(SPEC, PAGE_SIZE, SERVED_DTYPE).pages.page_bytes
    num_pages = (8 << 30) // page_bytes + 8
    run, pool = build(backend, graphs=True, num_pages=num_pages)
    expected = eager_logits(prefill_and_decode, (1, 2, 3, 4))
    far_pages = [1, num_pages // 2, num_pages - 2, num_pages - 1]
    torch.testing.assert_close(prefill_and_decode(run, far_pages), expected, atol=TOLERANCE, rtol=0)
    assert not pool[num_pages - 1].isnan().all()
