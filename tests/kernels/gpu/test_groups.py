"""The kernels for experts, adapters and ranks, against the torch reference."""

import math

import pytest
import torch

from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.blocks import Block
from splitserve.kernels.operands import Routing
from splitserve.kernels.reference import ReferenceKernels
from splitserve.models.layers.linear import Linear, LowRank, Part
from splitserve.models.layers.step import Step
from splitserve.models.quantization.quantize import quantize
from tests.support.checkpoints import logprobs_with, reference_logprobs, save_tiny
from tests.support.gpu import HALF_DTYPES, assert_close, gpu_kernels, needs_gpu
from tests.support.kernels import (
    GREEDY,
    LIMITS,
    SIGMOID_ROUTING,
    SILU,
    adapted_outputs,
    expert_outputs,
    on_rows,
    random,
)


@pytest.fixture(autouse=True)
def poison_new_tensors(monkeypatch):
    """Make whatever a kernel leaves unwritten NaN, or an index far out of bounds."""

    def new_empty(like, *shape, dtype=None, **kwargs):
        dtype = dtype or like.dtype
        poison = math.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return like.new_full(shape, poison, dtype=dtype, **kwargs)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def run_on_tokens(kernels, forward, tokens):
    """Run a forward pass that needs no pages on one sequence."""
    batch = to_batch([Slice(list(tokens), start=0, page_table=[], sampling_params=None)])
    return kernels.compile(forward, LIMITS)(batch).cpu()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("num_rows", "routing", "quant_format"),
    [
        (
            90,
            Routing(top_k=4, normalize=False, local_experts=range(3, 6)),
            None,
        ),  # A group has two tiles.
        (9, Routing(top_k=2, normalize=True, local_experts=range(7)), "int8"),
        (9, Routing(top_k=2, normalize=True, local_experts=range(7)), "int4"),
        (9, Routing(top_k=2, normalize=True, local_experts=range(7)), "fp8"),
        (9, SIGMOID_ROUTING, "mxfp4"),
    ],
)
@pytest.mark.usefixtures("ordered_products")
def test_experts_match_the_reference_in_any_batch(num_rows, routing, quant_format, dtype):
    def outputs(kernels, rows):
        return expert_outputs(kernels, rows, routing, quant_format, dtype, biases=True)

    whole = outputs(gpu_kernels(dtype=dtype, deterministic=True), range(num_rows))
    assert_close(whole, outputs(ReferenceKernels(), range(num_rows)), dtype)
    last = outputs(gpu_kernels(dtype=dtype, deterministic=True), range(num_rows - 2, num_rows))
    assert last.any()
    assert torch.equal(last, whole[-2:])


def test_many_experts_with_equal_logits():
    routing = Routing(top_k=8, normalize=True, local_experts=range(120, 126))
    logits = (random(140, 128) * 2).round()
    logits[3, 2:] = -math.inf

    def outputs(kernels):
        stack = kernels.stack(
            (random(8, 128, seed=expert) / 11 for expert in routing.local_experts), 6
        )
        table = kernels.matrix(logits)

        def forward(inputs):
            groups = kernels.top_groups(kernels.embed(table, inputs), routing)
            x = kernels.spread(kernels.embed(kernels.matrix(random(140, 128)), inputs), groups)
            return kernels.combine(kernels.grouped_linear(x, stack, groups), groups)

        return run_on_tokens(kernels, forward, range(140))

    assert_close(outputs(gpu_kernels()), outputs(ReferenceKernels()), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_choose_real_experts_and_spoil_only_their_row():
    kernels = gpu_kernels()
    logits = random(5, 7)
    logits[0, 3] = math.nan
    logits[1, 3] = math.inf
    logits[2] = math.nan
    logits[3] = -math.inf
    routing = Routing(top_k=3, normalize=True, local_experts=range(7))
    groups = kernels.top_groups(kernels.matrix(logits), routing)
    assert all(
        0 <= first < second < third < 7 for first, second, third in groups.group_ids.tolist()
    )
    ones = kernels.spread(kernels.matrix(torch.ones(5, 1)), groups)
    assert kernels.combine(ones, groups).isnan().flatten().tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("outputs_only", [False, True])
@pytest.mark.parametrize("adapters", [["a", "", "b", "a"], [""]])
def test_adapters_match_the_reference(adapters, outputs_only, dtype):
    actual = adapted_outputs(gpu_kernels(dtype=dtype), adapters, outputs_only, dtype)
    expected = adapted_outputs(ReferenceKernels(), adapters, outputs_only, dtype)
    assert_close(actual, expected, dtype)


def test_rows_with_no_adapter_keep_their_bits():
    kernels = gpu_kernels()
    row = torch.tensor([[-0.0, math.nan, 1e-7, 3]], dtype=torch.float16)
    stack = kernels.stack([row.expand(4, 4)], 1)
    table = kernels.matrix(row)

    def forward(inputs):
        x = kernels.embed(table, inputs)
        groups = kernels.adapter_groups(1, inputs, outputs_only=False)
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
        return kernels.combine(members, groups, onto=x)

    actual = run_on_tokens(kernels, forward, [0])
    assert torch.equal(actual.view(torch.int16), row.view(torch.int16))


def test_graphs_follow_the_batch_and_replaced_adapters_and_a_step_may_have_no_outputs():
    def run_steps(kernels, graphs):
        def stack(width, depth):
            return kernels.stack((random(width, depth, seed=seed) / 8 for seed in range(3)), 3)

        table = kernels.matrix(random(9, 136))
        low_rank = LowRank(shrink=stack(8, 136), expand=stack(136, 8))
        linear = Linear((Part(kernels.matrix(random(136, 136) / 12)),), low_rank=low_rank)
        router = kernels.matrix(random(4, 136) / 12)
        routing = Routing(top_k=2, normalize=True, local_experts=range(1, 4))
        gate_up = stack(32, 136)
        down = stack(136, 16)

        def forward(inputs):
            x = kernels.output_rows(kernels.embed(table, inputs), inputs)
            adapters = kernels.adapter_groups(3, inputs, outputs_only=True)
            x = linear(
                Step(kernels=kernels, inputs=inputs, pools=None, layout=None, adapters=adapters), x
            )
            groups = kernels.top_groups(kernels.linear(x, router), routing)
            members = kernels.grouped_linear(kernels.spread(x, groups), gate_up, groups)
            members = kernels.grouped_linear(kernels.activate(members, SILU), down, groups)
            return kernels.combine(members, groups)

        program = kernels.compile(forward, LIMITS)
        if graphs:
            program.capture_graphs()
        for step, adapters in enumerate((["a", "b", "", "a"], ["", "a", "b"], [""])):
            values = kernels.pin(random(136, 8, seed=step + 5) / 8)
            kernels.replace(low_rank.expand, step % 2, [Block(0, 0, values)])
            slices = [
                Slice(
                    [step + index], start=0, page_table=[0], sampling_params=GREEDY, adapter=adapter
                )
                for index, adapter in enumerate(adapters)
            ]
            yield program(to_batch(slices)).to("cpu", copy=True)
        no_outputs = Slice([1, 2], start=0, page_table=[0], sampling_params=None, adapter="a")
        yield program(to_batch([no_outputs])).cpu()

    actual = list(run_steps(gpu_kernels(), graphs=True))
    expected = list(run_steps(ReferenceKernels(), graphs=False))
    assert_close(actual, expected, torch.float32)


def test_a_shard_of_a_quantized_table_beside_received_rows():
    def rows(kernels):
        table = kernels.matrix(quantize(random(3, 300), "int8"))

        def forward(inputs):
            received = kernels.exchange(lambda x, out: out.fill_(x.shape[1] + 1), None, 2, inputs)
            return kernels.join(kernels.embed(table, inputs, first=2), received)

        return run_on_tokens(kernels, forward, [1, 2, 5, 4, 0])

    torch.testing.assert_close(rows(gpu_kernels()), rows(ReferenceKernels()).half())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_tiny_model_has_transformers_logprobs(family, tmp_path):
    folder = save_tiny(family, tmp_path, torch.float32)
    tokens = list(range(10, 16))
    actual = logprobs_with(gpu_kernels(dtype=torch.float32), folder, tokens).cpu()
    assert_close(actual, reference_logprobs(folder, tokens), torch.float32)


@needs_gpu
def test_a_stack_beyond_32_bit_offsets():
    kernels = gpu_kernels()
    weight = (random(4096, 4096) / 64).half()
    blank = torch.zeros_like(weight, device=kernels.device.torch_device)
    stack = kernels.stack([*[blank] * 129, weight], 130)
    logits = torch.arange(130.0)[None]
    routing = Routing(top_k=1, normalize=True, local_experts=range(130))
    groups = kernels.top_groups(kernels.matrix(logits), routing)

    def last_expert(x):
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
        return kernels.combine(members, groups)

    x = random(1, 4096, seed=1).half()
    assert_close(on_rows(kernels, x, last_expert, [0]), x.float() @ weight.float().T, torch.float16)
