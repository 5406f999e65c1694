"""The parts of a transformer layer. Each holds its weights, and runs on the kernels it is given."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from splitserve.kernels.interface import Groups, Kernels, Matrix, Norm, Routing, Rows, Stack


class LowRank(NamedTuple):
    """The LoRA matrices of one linear layer. Each stack has one matrix for each adapter slot.

    An adapter adds `x @ shrink.T @ expand.T` to the layer's output.
    """

    shrink: Stack  # lora_A
    expand: Stack  # lora_B, already scaled


@dataclass(frozen=True)
class Linear:
    """A linear layer, to which each row's LoRA adapter adds its own term."""

    weight: Matrix
    bias: Tensor | None = None
    low_rank: LowRank | None = None

    def __call__(self, kernels: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        product = kernels.linear(x, self.weight, self.bias)
        if not self.low_rank:
            return product
        members = kernels.spread(x, adapters)
        members = kernels.grouped_linear(members, self.low_rank.shrink, adapters)
        members = kernels.grouped_linear(members, self.low_rank.expand, adapters)
        return kernels.combine(members, adapters, product)


@dataclass(frozen=True)
class Mlp:
    """A dense MLP with a SiLU gate."""

    gate_up: Linear
    down: Linear

    def __call__(self, kernels: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        gate_up = self.gate_up(kernels, x, adapters)
        return self.down(kernels, kernels.silu_mul(gate_up), adapters)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, which takes the place of an `Mlp`. Adapters do not apply to it."""

    router: Matrix
    routing: Routing
    gate_up: Stack
    down: Stack

    def __call__(self, kernels: Kernels, x: Rows, adapters: Groups | None = None) -> Rows:
        groups = kernels.top_groups(kernels.linear(x, self.router), self.routing)
        members = kernels.spread(x, groups)
        members = kernels.silu_mul(kernels.grouped_linear(members, self.gate_up, groups))
        members = kernels.grouped_linear(members, self.down, groups)
        return kernels.combine(members, groups)


@dataclass(frozen=True)
class Layer:
    """The weights of a transformer layer, except for its input norm.

    That norm is kept apart because draft heads use this class too, and normalize their input in
    other ways.
    """

    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear  # attention's output projection
    mlp_norm: Norm
    mlp: Mlp | Experts
