"""Products in which each row has its own matrices: its experts, or its adapter.

Every row makes equally many choices, and a member is kept at its choice's place, so no shape
depends on what was chosen. The place of a choice that is not held is never written or read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.matmul import product
from splitserve.kernels.gpu.quantized import NARROW, WIDE, Coded, coded_product
from splitserve.kernels.interface import Routing

_CHOOSING_ROWS, _BLOCK = 16, 1024


class Groups(NamedTuple):
    chosen: Tensor  # [row, choice]: groups in rising order, and -1 for any that is not held
    weights: Tensor  # [row, choice]
    places: Tensor  # [group, row]: the places of its members come first
    counts: Tensor  # [group]

    @classmethod
    def of(cls, chosen: Tensor, weights: Tensor, count: int) -> "Groups":
        places, counts = chosen.new_empty(count, len(chosen)), chosen.new_empty(count)
        _list_members[(count,)](places, counts, chosen, len(chosen), chosen.numel(), BLOCK=_BLOCK)
        return cls(chosen, weights, places, counts)


class Members(NamedTuple):
    values: Tensor
    sharing: int  # this many places in turn have one row of values, so spreading copies nothing
    chosen: Tensor | None  # negative for the rows of values that are not written, if any


def top_groups(logits: Tensor, routing: Routing) -> Groups:
    (rows, experts), held = logits.shape, routing.held
    chosen = logits.new_empty(rows, routing.top, dtype=torch.int32)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    _choose_top[(triton.cdiv(rows, _CHOOSING_ROWS),)](
        chosen, weights, logits, rows, experts, held.start, held.stop,
        TOP=routing.top, NORMALIZE=routing.normalize,
        ROWS=_CHOOSING_ROWS, EXPERTS=triton.next_power_of_2(experts),
    )  # fmt: skip
    return Groups.of(chosen, weights, len(held))


@triton.jit(do_not_specialize=["row_count"])
def _choose_top(
    chosen, weights, all_logits, row_count, expert_count, first, end,
    TOP: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    own = all_logits + tl.minimum(rows, row_count - 1) * expert_count + experts
    logits = tl.load(own, experts < expert_count, -float("inf")).to(tl.float32)
    # NaN equals nothing, and would leave a choice unmade. It still reaches the weights.
    keys = tl.where(logits == logits, logits, float("inf"))
    shares, taken = tl.exp(logits - tl.max(keys, 1)[:, None]), tl.zeros([ROWS, EXPERTS], tl.int1)
    for _ in range(TOP):
        best = tl.max(tl.where(taken, -float("inf"), keys), 1)[:, None]
        taken |= experts == tl.min(tl.where(taken | (keys < best), EXPERTS, experts), 1)[:, None]
    if NORMALIZE:
        shares = tl.where(taken, shares, 0.0)
    places, wanted = rows * TOP + tl.cumsum(taken.to(tl.int32), 1) - 1, taken & (rows < row_count)
    groups = tl.where((experts >= first) & (experts < end), experts - first, -1)
    tl.store(chosen + places, groups, wanted)
    tl.store(weights + places, shares / tl.sum(shares, 1)[:, None], wanted)


@triton.jit(do_not_specialize=["row_count", "choices"])
def _list_members(places, counts, chosen, row_count, choices, BLOCK: tl.constexpr):
    """One group's. A row is in it at most once."""
    group, count = tl.program_id(0), 0
    listed = places + group.to(tl.int64) * row_count
    for start in range(0, choices, BLOCK):
        each = start + tl.arange(0, BLOCK)
        ours = tl.load(chosen + each, each < choices, -1) == group
        tl.store(listed + count + tl.cumsum(ours.to(tl.int32)) - 1, each, ours)
        count += tl.sum(ours.to(tl.int32))
    tl.store(counts + group, count)


def linear(members: Members, stack: Tensor | Coded, groups: Groups) -> Members:
    parts = stack.parts if isinstance(stack, Coded) else (stack, stack, stack)
    x, (count, width, _), (rows, top) = members.values, parts[0].shape, groups.chosen.shape
    # The matrix alone decides the tile, so the batch cannot change the order of a sum. An adapter's
    # first matrix has so few columns that wide tiles would leave most of the GPU idle.
    tiling, code, scaled, aligned = NARROW if 16 * width <= x.shape[1] else WIDE, None, 0, False
    if isinstance(stack, Coded):
        tiling = tiling.within(stack.group)
        code, scaled, aligned = stack.code, stack.group, stack.aligned(tiling.DEPTH)
    out = x.new_empty(rows * top, width)
    # However the members fall, only the last tile of each group is not full.
    full_or_last = (len(out) + min(count, len(out)) * (tiling.ROWS - 1)) // tiling.ROWS
    tiles = min(full_or_last, count * triton.cdiv(rows, tiling.ROWS))
    _grouped_linear[(tiles * triton.cdiv(width, tiling.COLUMNS),)](
        out, x, *parts, groups.places, groups.counts, rows, count, members.sharing,
        width, x.shape[1], scaled,
        CODE=code, ALIGNED=aligned, GROUPS=triton.next_power_of_2(count), **tiling._asdict(),
    )  # fmt: skip
    return Members(out, 1, groups.chosen)


@triton.jit(do_not_specialize=["row_count"])
def _grouped_linear(
    out, x, stack, zeros, scales, places, counts, row_count, group_count, sharing,
    width, depth, scaled,
    CODE: tl.constexpr, ALIGNED: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Programs take the groups in turn, so that each is cached while it is used. Spares end."""
    every = tl.arange(0, GROUPS)
    tiles = (tl.load(counts + every, every < group_count, 0) + (ROWS - 1)) // ROWS
    programs = tiles * ((width + (COLUMNS - 1)) // COLUMNS)
    passed = tl.cumsum(programs) <= tl.program_id(0)
    group = tl.sum(passed.to(tl.int64))
    if group < group_count:
        index = tl.program_id(0) - tl.sum(tl.where(passed, programs, 0))
        count = tl.load(counts + group)
        own_tiles = (count + (ROWS - 1)) // ROWS
        listed = (index % own_tiles * ROWS + tl.arange(0, ROWS))[:, None]
        columns, real = index // own_tiles * COLUMNS + tl.arange(0, COLUMNS), listed < count
        members = tl.load(places + group * row_count + listed, real, 0).to(tl.int64)
        rows, own = x + members // sharing * depth, group * width + tl.minimum(columns, width - 1)
        inside = columns[None, :] < width
        if CODE is None:
            weights = stack + own[None, :] * depth
            sums = product(rows, real, weights, inside, depth, ROWS, COLUMNS, DEPTH)
        else:
            sums = coded_product(
                rows, real, stack, zeros, scales, own[:, None], depth, scaled,
                CODE, ALIGNED, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
        tl.store(out + members * width + columns[None, :], sums, real & inside)


def combine(members: Members, groups: Groups, onto: Tensor | None) -> Tensor:
    (rows, top), width = groups.chosen.shape, members.values.shape[1]
    out = members.values.new_empty(rows, width) if onto is None else onto
    _combine[rows, triton.cdiv(width, _BLOCK)](
        out, members.values, groups.chosen, groups.weights, members.sharing, width,
        ONTO=onto is not None, TOP=top, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _combine(
    out, members, chosen, weights, sharing, width,
    ONTO: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < width, out + row * width + columns
    total, changed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int1)
    for choice in tl.static_range(TOP):
        place = row * TOP + choice
        held = tl.load(chosen + place) >= 0
        member = tl.load(members + place // sharing * width + columns, inside & held, 0.0)
        total += member.to(tl.float32) * tl.load(weights + place, held, 0.0)
        changed |= inside & held
    if ONTO:
        tl.store(cells, tl.load(cells, changed, 0.0).to(tl.float32) + total, changed)
    else:
        tl.store(cells, total, inside)
