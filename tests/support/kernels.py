"""Single kernels, run through any back end."""

import math
from dataclasses import replace

import numpy as np
import torch

from splitserve.engine.runner import noise_key, to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.interface import (
    NO_LOGIT_EDITS,
    Attention,
    Limits,
    LogitEdits,
    Norm,
    PoolShape,
    Sampling,
)
from splitserve.models.quantization.quantize import quantize
from splitserve.request import SamplingParams
from splitserve.system.cores import Cores

LIMITS = Limits(rows=256, sequences=4, context=256)
ROWS = 256
GREEDY = SamplingParams(1, 0.0, 1.0, 0, 0, frozenset())


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_rows(kernels, table, function, rows):
    """`function` of the table's rows."""
    packed = kernels.matrix(table)
    program = kernels.compile(lambda inputs: function(kernels.embed(packed, inputs)), LIMITS)
    return program(to_batch([Slice(list(rows), 0, [], None)])).to("cpu", torch.float32, copy=True)


def quantized_products(kernels, rows):
    """Rows of an int8 table times each kind of matrix, side by side."""
    weight, order = random(70, 200, seed=1) / 14, random(200).argsort().int()
    kinds = [quantize(weight, code) for code in ("int8", "int4", "fp8")]
    kinds.append(replace(kinds[1], order=order))
    for group, kind in ((200, kinds[2]), (24, kinds[1])):  # One for a whole row, and an odd one.
        cells = torch.arange(-(-200 // group)) // 2
        kinds.append(
            replace(kind, group=group, zeros=kind.zeros[:, cells], scales=kind.scales[:, cells])
        )
    matrices, bias = [kernels.matrix(kind) for kind in kinds], kernels.constant(random(70, seed=2))

    def products(x):
        joined = x
        for index, matrix in enumerate(matrices):
            joined = kernels.join(joined, kernels.linear(x, matrix, bias if index % 2 else None))
        return joined

    return on_rows(kernels, quantize(random(ROWS, 200), "int8"), products, rows)


def expert_outputs(kernels, rows, routing, code=None, dtype=torch.bfloat16):
    """Seven experts. Two always have equal logits, and one is never chosen."""
    table = torch.cat(((random(ROWS, 71) * 4).round() / 4, torch.ones(ROWS, 1)), dim=1).to(dtype)
    gate = (random(7, 72, seed=1) * 4).round() / 32  # So that every sum is exact.
    gate[4], gate[5, -1] = gate[1], -30

    def stack(width, depth):
        weights = ((random(width, depth, seed=n + 2) / 8).to(dtype) for n in routing.held)
        coded = (quantize(each, code) if code else each for each in weights)
        return kernels.stack(coded, len(routing.held))

    router, gate_up, down = kernels.matrix(gate.to(dtype)), stack(2 * 40, 72), stack(72, 40)

    def experts(x):
        groups = kernels.top_groups(kernels.linear(x, router), routing)
        inner = kernels.grouped_linear(kernels.spread(x, groups), gate_up, groups)
        return kernels.combine(
            kernels.grouped_linear(kernels.silu_mul(inner), down, groups), groups
        )

    return on_rows(kernels, table, experts, rows)


def adapted_outputs(kernels, adapters, outputs_only, dtype=torch.bfloat16):
    """A sequence of five rows for each adapter's name. Its table is only tokens 2 to 4."""
    table = kernels.matrix(random(3, 24).to(dtype))
    stack = kernels.stack([torch.ones(24, 24, dtype=dtype)] * 3, 3)

    def forward(inputs):
        x = kernels.embed(table, inputs, first=2)
        x = kernels.output_rows(x, inputs) if outputs_only else x
        groups = kernels.adapter_groups(3, inputs, outputs_only=outputs_only)
        y = kernels.combine(
            kernels.grouped_linear(kernels.spread(x, groups), stack, groups), groups, x
        )
        return kernels.exchange(lambda given, out: out.copy_(given[:, 4:] * 2), y, 20, inputs)

    program = kernels.compile(forward, LIMITS)
    for slot in (0, 1):
        kernels.replace(stack, slot, (random(24, 24, seed=slot + 1) / 5).to(dtype))
    slices = [Slice([1, 2, 5, 4, 3], 0, [], GREEDY, adapter=name) for name in adapters]
    return program(to_batch(slices)).to("cpu", torch.float32, copy=True)


def cpu(threads):
    return CpuKernels(Cores(range(threads)))


def attention(
    kernels, group, head_dim, page_size, window, kv_dtype, dtype=torch.bfloat16, graphs=False
):
    """A function from slices to attention's output, over a pool that starts out as NaN."""
    shape = PoolShape(768 // page_size + 3, 2, 2, 2, page_size, head_dim)
    pool = kernels.pool(shape, kv_dtype)
    angles = random(LIMITS.context, head_dim // 2, seed=1) * 10
    rope = kernels.constant(torch.cat((angles.cos(), angles.sin()), dim=1))
    norm = Norm(kernels.constant(random(head_dim, seed=2)), 1e-6) if window else None
    layer = Attention(pool[:, :, 1], 2 * group, rope, window, norm, norm)
    packed = kernels.matrix(random(ROWS, (2 * group + 4) * head_dim).to(dtype))

    def forward(inputs):
        queries = kernels.rope_and_store(kernels.embed(packed, inputs), layer, inputs)
        return kernels.attend(queries, layer, inputs)

    program = kernels.compile(forward, LIMITS)
    if graphs:
        program.capture_graphs()
    pool.fill_(math.nan)
    order = torch.randperm(shape.pages, generator=torch.Generator().manual_seed(0)).tolist()

    def run(*parts, shared=(0, 0, 0)):
        """A part is (sequence, start, end). `shared` has the pages each takes from sequence 0."""
        tables = [order[::3][:count] + order[who::3][count:] for who, count in enumerate(shared)]
        slices = [
            Slice(
                list(range(who + start, who + end)),
                start,
                tables[who][: -(-end // page_size)],
                GREEDY,
            )
            for who, start, end in parts
        ]
        return program(to_batch(slices)).to("cpu", torch.float32, copy=True)

    return run


def draw(kernels, logits, temperature, top_k=0, top_p=1.0, min_p=0.0, ids=None, logit_edits=None):
    """Every other row asks for its likeliest tokens."""
    cuts, ids = (top_k, top_p, min_p), ids or (0, logits.shape[1])
    rows = [(temperature, *cuts, noise_key(7, row), *ids, row % 2) for row in range(len(logits))]
    return kernels.sample(logits.contiguous(), Sampling.of(rows), logit_edits or NO_LOGIT_EDITS)


def random_logit_edits(rows, vocabulary):
    """Edits on two rows of three, and masks on two of three."""
    rng, every = np.random.default_rng(0), np.arange(rows, dtype=np.int32)
    edited, masked = every[every % 3 != 0], every[every % 3 != 1]
    tokens = np.concatenate([rng.permutation(vocabulary)[:300] for _ in edited]).astype(np.int32)
    scales, offsets = rng.uniform(0.3, 2, len(tokens)), rng.normal(0, 3, len(tokens))
    masks = rng.integers(-(2**31), 2**31, (len(masked), vocabulary // 32 + 1), np.int32)
    return LogitEdits(
        edited.repeat(300), tokens, scales.astype("f"), offsets.astype("f"), masked, masks
    )


def assert_same_samples(ours, expected):
    assert ours.tokens.tolist() == expected.tokens.tolist()
    assert ours.top_tokens.tolist() == expected.top_tokens.tolist()
    for name in ("logprobs", "top_logprobs"):
        own, wanted = getattr(ours, name).float(), getattr(expected, name)
        torch.testing.assert_close(own, wanted, atol=1e-4, rtol=0)
