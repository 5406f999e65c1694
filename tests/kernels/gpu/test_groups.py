"""The kernels for experts, adapters and ranks, against the torch reference."""

import math

import pytest
import torch

from splitserve.engine.runner import to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.kernels.interface import Routing
from splitserve.kernels.reference import ReferenceKernels
from splitserve.models.layers import Experts, Linear, LowRank
from splitserve.models.quantization.quantize import quantize
from tests.support.checkpoints import logprobs_with, reference_logprobs, save_tiny
from tests.support.gpu import HALVES, assert_close, gpu, needs_gpu
from tests.support.kernels import GREEDY, LIMITS, adapted_outputs, expert_outputs, on_rows, random


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Whatever a kernel leaves unwritten is NaN, or an index far out of bounds."""

    def new_empty(like, *shape, dtype=None, **more):
        dtype = dtype or like.dtype
        poison = math.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return like.new_full(shape, poison, dtype=dtype, **more)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "routing", "code"),
    [
        (90, Routing(4, False, range(3, 6)), None),  # More than a tile in one group.
        *((9, Routing(2, True, range(7)), code) for code in ("int8", "int4", "fp8")),
    ],
)
@pytest.mark.usefixtures("ordered_products")
def test_experts_match_the_reference_in_any_batch(rows, routing, code, dtype):
    def outputs(kernels, rows):
        return expert_outputs(kernels, rows, routing, code, dtype)

    whole = outputs(gpu(dtype=dtype, deterministic=True), range(rows))
    assert_close(whole, outputs(ReferenceKernels(), range(rows)), dtype)
    last = outputs(gpu(dtype=dtype, deterministic=True), range(rows - 2, rows))
    assert last.any()
    assert torch.equal(last, whole[-2:])


def test_many_experts_with_equal_logits():
    logits, routing = (random(140, 128) * 2).round(), Routing(8, True, range(120, 126))
    logits[3, 2:] = -math.inf

    def outputs(kernels):
        stack = kernels.stack((random(8, 128, seed=n) / 11 for n in routing.held), 6)
        table = kernels.matrix(logits)

        def forward(inputs):
            groups = kernels.top_groups(kernels.embed(table, inputs), routing)
            x = kernels.spread(kernels.embed(kernels.matrix(random(140, 128)), inputs), groups)
            return kernels.combine(kernels.grouped_linear(x, stack, groups), groups)

        batch = to_batch([Slice(list(range(140)), 0, [], None)])
        return kernels.compile(forward, LIMITS)(batch).cpu()

    assert_close(outputs(gpu()), outputs(ReferenceKernels()), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_choose_real_experts_and_spoil_only_their_row():
    kernels, logits = gpu(), random(5, 7)
    logits[0, 3], logits[1, 3], logits[2], logits[3] = math.nan, math.inf, math.nan, -math.inf
    groups = kernels.top_groups(kernels.matrix(logits), Routing(3, True, range(7)))
    assert all(0 <= a < b < c < 7 for a, b, c in groups.chosen.tolist())
    ones = kernels.spread(kernels.matrix(torch.ones(5, 1)), groups)
    assert kernels.combine(ones, groups).isnan().flatten().tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("outputs_only", [False, True])
@pytest.mark.parametrize("adapters", [["a", "", "b", "a"], [""]])
def test_adapters_match_the_reference(adapters, outputs_only, dtype):
    both = gpu(dtype=dtype), ReferenceKernels()
    assert_close(*(adapted_outputs(k, adapters, outputs_only, dtype) for k in both), dtype)


def test_rows_with_no_adapter_keep_their_bits():
    kernels, table = gpu(), torch.tensor([[-0.0, math.nan, 1e-7, 3]], dtype=torch.float16)
    stack, packed = kernels.stack([table.expand(4, 4)], 1), kernels.matrix(table)

    def forward(inputs):
        x = kernels.embed(packed, inputs)
        groups = kernels.adapter_groups(1, inputs, outputs_only=False)
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
        return kernels.combine(members, groups, x)

    ours = kernels.compile(forward, LIMITS)(to_batch([Slice([0], 0, [], None)]))
    assert torch.equal(ours.cpu().view(torch.int16), table.view(torch.int16))


def test_graphs_follow_the_batch_and_replaced_adapters_and_a_step_may_have_no_outputs():
    def steps(k, graphs):
        def stack(width, depth):
            return k.stack((random(width, depth, seed=n) / 8 for n in range(3)), 3)

        table, low_rank = k.matrix(random(9, 136)), LowRank(stack(8, 136), stack(136, 8))
        linear = Linear(k.matrix(random(136, 136) / 12), None, low_rank)
        routing = Routing(2, True, range(1, 4))
        experts = Experts(k.matrix(random(4, 136) / 12), routing, stack(32, 136), stack(136, 16))

        def forward(inputs):
            x = k.output_rows(k.embed(table, inputs), inputs)
            return experts(k, linear(k, x, k.adapter_groups(3, inputs, outputs_only=True)))

        program = k.compile(forward, LIMITS)
        if graphs:
            program.capture_graphs()
        for step, names in enumerate((["a", "b", "", "a"], ["", "a", "b"], [""])):
            k.replace(low_rank.expand, step % 2, random(136, 8, seed=step + 5) / 8)
            slices = [Slice([step + n], 0, [0], GREEDY, adapter=a) for n, a in enumerate(names)]
            yield program(to_batch(slices)).to("cpu", copy=True)
        yield program(to_batch([Slice([1, 2], 0, [0], None, adapter="a")])).cpu()

    ours, expected = list(steps(gpu(), True)), list(steps(ReferenceKernels(), False))
    assert_close(ours, expected, torch.float32)


def test_a_part_of_a_coded_table_beside_received_rows():
    def rows(kernels):
        table = kernels.matrix(quantize(random(3, 300), "int8"))

        def forward(inputs):
            received = kernels.exchange(lambda x, out: out.fill_(x.shape[1] + 1), None, 2, inputs)
            return kernels.join(kernels.embed(table, inputs, first=2), received)

        return kernels.compile(forward, LIMITS)(to_batch([Slice([1, 2, 5, 4, 0], 0, [], None)]))

    torch.testing.assert_close(rows(gpu()).cpu(), rows(ReferenceKernels()).half())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_tiny_model_has_transformers_logprobs(family, tmp_path):
    folder, tokens = save_tiny(family, tmp_path, torch.float32), list(range(10, 16))
    ours = logprobs_with(gpu(dtype=torch.float32), folder, tokens).cpu()
    assert_close(ours, reference_logprobs(folder, tokens), torch.float32)


@needs_gpu
def test_a_stack_beyond_32_bit_offsets():
    kernels, weight = gpu(), (random(4096, 4096) / 64).half()
    blank = torch.zeros_like(weight, device=kernels.device.torch)
    stack, logits = kernels.stack([*[blank] * 129, weight], 130), torch.arange(130.0)[None]
    groups = kernels.top_groups(kernels.matrix(logits), Routing(1, True, range(130)))

    def last(x):
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
        return kernels.combine(members, groups)

    x = random(1, 4096, seed=1).half()
    assert_close(on_rows(kernels, x, last, [0]), x.float() @ weight.float().T, torch.float16)
