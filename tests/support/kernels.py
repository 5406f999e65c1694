"""Small forward passes that exercise one or two kernels, on any back end."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from splitserve.common.activation import Activation
from splitserve.common.arithmetic import ceil_div
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import noise_key, to_batch
from splitserve.kernels.batch import Limits
from splitserve.kernels.blocks import Block
from splitserve.kernels.operands import Attention, Norm, PoolShape, Routing
from splitserve.kernels.quantized import FP4_FORMATS, Quantized
from splitserve.kernels.samples import NO_LOGIT_EDITS, LogitEdits, Sampling, SamplingRow
from splitserve.models.quantization.quantize import quantize
from splitserve.request import SamplingParams
from splitserve.system.cores import Cores

LIMITS = Limits(max_rows=256, max_sequences=4, context_length=256)
ROWS = 256
ATTENTION_PARAMETERS = ("group", "head_dim", "page_size", "window")
SILU = Activation("silu")
GREEDY = SamplingParams(
    max_tokens=1, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
)


def cpu(num_threads, activation_dtype="auto"):
    """Return a CPU back end with this many threads."""
    from splitserve.kernels.cpu.backend import CpuKernels  # The GPU tests need no numba.

    return CpuKernels(Cores(range(num_threads)), activation_dtype)


def random(*shape, seed=0):
    """Return normally distributed values that depend only on the shape and the seed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _run(program, slices):
    """Run one step, and return a float32 copy of its result on the host."""
    return program(to_batch(slices)).to("cpu", torch.float32, copy=True)


def on_rows(kernels, table, function, rows):
    """Embed these rows of `table`, and return what the kernels in `function` make of them."""
    packed = kernels.matrix(table)
    program = kernels.compile(lambda inputs: function(kernels.embed(packed, inputs)), LIMITS)
    return _run(program, [Slice(tokens=list(rows), start=0, page_table=[], sampling_params=None)])


def elementwise_functions(kernels):
    """Return each activation, and scaling with and without an addend, as functions of rows."""
    activations = [
        SILU,
        Activation("silu", gated=False),
        Activation("gelu_tanh"),
        Activation("clamped_silu", alpha=1.702, limit=0.7),
        Activation("soft_cap", gated=False, limit=2.0),
    ]
    return [
        *(partial(kernels.activate, activation=activation) for activation in activations),
        lambda x: kernels.scale_add(x, 0.3),
        lambda x: kernels.scale_add(x, 0.3, x),
    ]


def random_fp4(quant_format, width, depth, seed=0):
    """Return an FP4 matrix with every code, and with weights of about 0.05."""
    generator = torch.Generator().manual_seed(seed)
    group_size = 16 if quant_format == "nvfp4" else 32
    # The scales of NVFP4 include subnormal ones.
    min_scale, max_scale, factor = (0, 0x7F, 2e-4) if quant_format == "nvfp4" else (117, 124, 1)

    def random_bytes(low, high, num_columns):
        return torch.randint(low, high, (width, num_columns), generator=generator).byte()

    return Quantized(
        format=quant_format,
        codes=random_bytes(0, 16, depth),
        zeros=None,
        scales=random_bytes(min_scale, max_scale, ceil_div(depth, group_size)),
        group_size=group_size,
        row_scales=factor * (0.5 + torch.rand(width, 1, generator=generator) / 2),
    )


def quantized_products(kernels, rows):
    """Return rows of an int8 table, and their products with each kind of matrix, side by side."""
    width = 70
    depth = 200
    weight = random(width, depth, seed=1) / 14
    int8 = quantize(weight, "int8")
    int4 = quantize(weight, "int4")
    fp8 = quantize(weight, "fp8")

    def regrouped(matrix, group_size):
        source_groups = torch.arange(ceil_div(depth, group_size)) // 2
        zeros = matrix.zeros[:, source_groups]
        scales = matrix.scales[:, source_groups]
        return replace(matrix, group_size=group_size, zeros=zeros, scales=scales)

    kinds = [
        int8,
        int4,
        fp8,
        replace(int4, order=random(depth).argsort().int()),
        regrouped(fp8, depth),  # One group for a whole row.
        regrouped(int4, 24),  # A group size that is not a power of two.
        random_fp4("mxfp4", width, depth),
        random_fp4("nvfp4", width, depth),
    ]
    matrices = [kernels.matrix(kind) for kind in kinds]
    bias = kernels.constant(random(width, seed=2))

    def products(x):
        joined = x
        for index, matrix in enumerate(matrices):
            product = kernels.linear(x, matrix, bias if index % 2 else None)
            joined = kernels.join(joined, product)
        return joined

    return on_rows(kernels, quantize(random(ROWS, depth), "int8"), products, rows)


SIGMOID_ROUTING = Routing(
    top_k=3,
    normalize=False,
    local_experts=range(1, 7),
    choice_bias=torch.tensor([0.25, 0, -0.5, 0.125, 0, -1, 0]),
    expert_scales=torch.linspace(0.5, 2, 7),
)


def expert_outputs(kernels, rows, routing, code=None, dtype=torch.bfloat16, biases=False):
    """Run rows through seven experts. Two always have equal logits, and one is never chosen."""
    # The inputs and the router are coarse, so that every sum of the router's is exact.
    coarse_inputs = (random(ROWS, 71) * 4).round() / 4
    table = torch.cat((coarse_inputs, torch.ones(ROWS, 1)), dim=1).to(dtype)
    gate = (random(7, 72, seed=1) * 4).round() / 32
    gate[4] = gate[1]
    gate[5, -1] = -30

    def stack(width, depth):
        weights = [
            (random(width, depth, seed=expert + 2) / 8).to(dtype)
            for expert in routing.local_experts
        ]
        if code in FP4_FORMATS:
            weights = [random_fp4(code, width, depth, seed) for seed in routing.local_experts]
        elif code:
            weights = [quantize(weight, code) for weight in weights]
        return kernels.stack(iter(weights), len(routing.local_experts))

    router = kernels.matrix(gate.to(dtype))
    gate_up = stack(2 * 40, 72)
    down = stack(72, 40)

    down_bias = kernels.constant(random(7, 72, seed=9)[routing.local_experts]) if biases else None
    tensors = {"choice_bias": routing.choice_bias, "expert_scales": routing.expert_scales}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    routing = replace(routing, **{name: kernels.constant(tensors[name]) for name in tensors})

    def experts(x):
        groups = kernels.top_groups(kernels.linear(x, router), routing)
        inner = kernels.grouped_linear(kernels.spread(x, groups), gate_up, groups)
        members = kernels.grouped_linear(kernels.activate(inner, SILU), down, groups, down_bias)
        return kernels.combine(members, groups)

    return on_rows(kernels, table, experts, rows)


def adapted_outputs(kernels, adapters, outputs_only, dtype=torch.bfloat16):
    """Run a sequence of five rows for each adapter's name. The table has only tokens 2 to 4."""
    table = kernels.matrix(random(3, 24).to(dtype))
    stack = kernels.slots((24, 24), 3, dtype)
    for slot in range(3):
        kernels.replace(stack, slot, [Block(0, 0, kernels.pin(torch.ones(24, 24, dtype=dtype)))])

    def double_last_columns(x, out):
        out.copy_(x[:, 4:] * 2)

    def forward(inputs):
        x = kernels.embed(table, inputs, first=2)
        if outputs_only:
            x = kernels.output_rows(x, inputs)
        groups = kernels.adapter_groups(3, inputs, outputs_only=outputs_only)
        members = kernels.grouped_linear(kernels.spread(x, groups), stack, groups)
        adapted = kernels.combine(members, groups, onto=x)
        return kernels.exchange(double_last_columns, adapted, width=20, inputs=inputs)

    program = kernels.compile(forward, LIMITS)
    for slot in (0, 1):
        values = (random(20, 23, seed=slot + 1) / 5).to(dtype)
        kernels.replace(stack, slot, [Block(3, slot, kernels.pin(values))])
    slices = [
        Slice(tokens=[1, 2, 5, 4, 3], start=0, page_table=[], sampling_params=GREEDY, adapter=name)
        for name in adapters
    ]
    return _run(program, slices)


def layered_pool(kernels, dtype, num_pages, num_kv_heads, page_size, head_dim, num_layers=1):
    """Return a pool as [page, kv_head, layer, K/V, token, dim]."""
    shape = PoolShape(num_pages, page_size, num_kv_heads * num_layers * 2 * head_dim)
    return kernels.pool(shape, dtype).view(num_pages, num_kv_heads, num_layers, 2, page_size, -1)


def attention(
    kernels, group, head_dim, page_size, window, kv_dtype, dtype=torch.bfloat16, graphs=False
):
    """Return a function that runs a step of attention, over a pool that starts out as NaN.

    There are two KV heads, each with `group` query heads, and pages for three sequences.
    """
    num_pages = 768 // page_size + 3
    pool = layered_pool(kernels, kv_dtype, num_pages, 2, page_size, head_dim, num_layers=2)
    angles = random(LIMITS.context_length, head_dim // 2, seed=1) * 10
    rope = kernels.constant(torch.cat((angles.cos(), angles.sin()), dim=1))
    norm = Norm(kernels.constant(random(head_dim, seed=2)), eps=1e-6) if window else None
    layer = Attention(
        kv=pool[:, :, 1],
        num_heads=2 * group,
        rope=rope,
        window=window,
        query_norm=norm,
        key_norm=norm,
    )
    qkv_table = kernels.matrix(random(ROWS, (2 * group + 4) * head_dim).to(dtype))

    def forward(inputs):
        queries = kernels.rope_and_store(kernels.embed(qkv_table, inputs), layer, inputs)
        return kernels.attend(queries, layer, inputs)

    program = kernels.compile(forward, LIMITS)
    if graphs:
        program.capture_graphs()
    pool.fill_(math.nan)
    shuffled = torch.randperm(num_pages, generator=torch.Generator().manual_seed(0)).tolist()
    private_pages = [shuffled[sequence::3] for sequence in range(3)]

    def run(*chunks, shared=(0, 0, 0)):
        """Run chunks, each of which is (sequence, start, end).

        `shared` says how many pages each sequence takes from the start of sequence 0.
        """
        slices = []
        for sequence, start, end in chunks:
            num_shared = shared[sequence]
            pages = private_pages[0][:num_shared] + private_pages[sequence][num_shared:]
            pages = pages[: ceil_div(end, page_size)]
            tokens = list(range(sequence + start, sequence + end))
            slices.append(
                Slice(tokens=tokens, start=start, page_table=pages, sampling_params=GREEDY)
            )
        return _run(program, slices)

    return run


def draw(kernels, logits, temperature, top_k=0, top_p=1.0, min_p=0.0, ids=None, logit_edits=None):
    """Sample each row from the ids in `range(*ids)`. Odd rows ask for their likeliest tokens."""
    first_id, end_id = ids or (0, logits.shape[1])
    rows = [
        SamplingRow(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            noise_key=noise_key(7, row),
            first_id=first_id,
            end_id=end_id,
            top_logprobs=row % 2,
        )
        for row in range(len(logits))
    ]
    return kernels.sample(
        logits.contiguous(), Sampling.from_rows(rows), logit_edits or NO_LOGIT_EDITS
    )


def random_logit_edits(num_rows, vocab_size):
    """Return edits on two rows of every three, and masks on two of every three."""
    edits_per_row = 300
    rng = np.random.default_rng(0)
    rows = np.arange(num_rows, dtype=np.int32)
    edited_rows = rows[rows % 3 != 0]
    masked_rows = rows[rows % 3 != 1]
    tokens = np.concatenate([rng.permutation(vocab_size)[:edits_per_row] for _ in edited_rows])
    scales = rng.uniform(0.3, 2, len(tokens))
    offsets = rng.normal(0, 3, len(tokens))
    masks = rng.integers(-(2**31), 2**31, (len(masked_rows), vocab_size // 32 + 1), np.int32)
    return LogitEdits(
        edit_rows=edited_rows.repeat(edits_per_row),
        edit_tokens=tokens.astype(np.int32),
        edit_scales=scales.astype(np.float32),
        edit_offsets=offsets.astype(np.float32),
        mask_rows=masked_rows,
        masks=masks,
    )


def assert_same_samples(actual, expected):
    """Assert that the tokens are equal, and that their logprobs are close."""
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert actual.top_tokens.tolist() == expected.top_tokens.tolist()
    torch.testing.assert_close(actual.logprobs.float(), expected.logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actual.top_logprobs.float(), expected.top_logprobs, atol=1e-4, rtol=0
    )
