"""The parts of a transformer layer."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from splitserve.kernels.interface import Groups, Kernels, Matrix, Norm, Routing, Rows, Stack


class LowRank(NamedTuple):
    """A slot for each adapter. Its change to a product is `x @ shrink.T @ expand.T`."""

    shrink: Stack
    expand: Stack


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None
    low_rank: LowRank | None = None

    def __call__(self, k: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        product = k.linear(x, self.weight, self.bias)
        if not self.low_rank:
            return product
        members = k.spread(x, adapters)
        for stack in self.low_rank:
            members = k.grouped_linear(members, stack, adapters)
        return k.combine(members, adapters, product)


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, k: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        return self.down(k, k.silu_mul(self.gate_up(k, x, adapters)), adapters)


@dataclass(frozen=True)
class Experts:
    router: Matrix
    routing: Routing
    gate_up: Stack
    down: Stack

    def __call__(self, k: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        groups = k.top_groups(k.linear(x, self.router), self.routing)
        inner = k.silu_mul(k.grouped_linear(k.spread(x, groups), self.gate_up, groups))
        return k.combine(k.grouped_linear(inner, self.down, groups), groups)


@dataclass(frozen=True)
class Layer:
    """All but its first norm, which drafters do in their own ways."""

    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts
