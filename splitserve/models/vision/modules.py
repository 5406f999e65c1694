"""Loads a vision tower's linear layers and norms, as functions of rows."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import torch
from torch import Tensor

from splitserve.common.activation import Activation
from splitserve.kernels.interface import Rows
from splitserve.kernels.operands import GroupNorm, Norm
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.projections import whole
from splitserve.models.vision.spec import NormSpec

Module: TypeAlias = Callable[[Rows], Rows]


def in_turn(*modules: Module | None) -> Module:
    """Return the module that applies these one after another. None does nothing."""
    return lambda x: reduce(lambda rows, module: module(rows), filter(None, modules), x)


class Modules:
    """Loads the parts of one tower. Its matrices are floats, since they are a small share."""

    def __init__(self, loader: Loader, eps: float) -> None:
        self.kernels = loader.kernels
        self.weights = loader.weights
        self._loader = loader
        self._eps = eps

    def product(self, name: str, weight: Tensor, bias: Tensor | None) -> Module:
        """Return a linear layer of an `[out, in]` weight that has been read."""
        kernels = self.kernels
        matrix = self._loader.shared(name, lambda: kernels.matrix(weight.to(self.weights.dtype)))
        constant = None if bias is None else kernels.constant(bias)
        return lambda x: kernels.linear(x, matrix, constant)

    def linear(
        self,
        outputs: Sequence[tuple[str, int]],
        in_features: int,
        *,
        bias: bool,
        is_clipped: bool = False,
        orders: Sequence[Tensor] = (),
    ) -> Module:
        """Load modules that share an input, each with its number of outputs, as one layer.

        The first few may take their outputs in `orders`.
        """
        projections = [whole(module, size, in_features) for module, size in outputs]
        weights = [self._loader.floats(item, self.weights.dtype) for item in projections]
        for index, order in enumerate(orders):
            assert not bias
            weights[index] = weights[index][order.to(weights[index].device)]
        if not is_clipped:
            biases = torch.cat(list(map(self.weights.bias, projections))) if bias else None
            return self.product(projections[0].module, torch.cat(weights), biases)
        pairs = zip(projections, weights, strict=True)
        parts = [self._clipped(projection.module, weight) for projection, weight in pairs]
        return lambda x: reduce(self.kernels.join, [part(x) for part in parts])

    def norm(self, spec: NormSpec | None, size: int, parent: str = "") -> Module | None:
        """Load a norm over whole rows, if there is a spec. Its name is relative to `parent`."""
        if spec is None:
            return None
        module = spec.module and parent + spec.module
        if not spec.is_layer_norm:
            rms_norm = self.rms_norm(module, size, spec.offset)
            return lambda x: self.kernels.add_rms_norm(x, None, rms_norm)[0]
        weight, bias = (
            self.kernels.constant(self.weights.read(f"{module}.{name}", size))
            for name in ("weight", "bias")
        )
        norm = GroupNorm(weight=weight, bias=bias, eps=self._eps, size=size)
        return partial(self.kernels.group_norm, norm=norm)

    def rms_norm(
        self, module: str | None, size: int, offset: float = 0, order: Tensor | None = None
    ) -> Norm:
        """Load the parameters of an RMSNorm, whose columns may be in another `order`."""
        weight = self.weights.read(f"{module}.weight", size) if module else torch.ones(size)
        weight = weight if order is None else weight[order.to(weight.device)]
        return Norm(weight=self.kernels.constant(weight.float() + offset), eps=self._eps)

    def activation(self, activation: Activation) -> Module:
        """Return an activation function."""
        return partial(self.kernels.activate, activation=activation)

    def _clipped(self, module: str, weight: Tensor) -> Module:
        def clamp(side: str) -> Module:
            name = f"{module.rpartition('.')[0]}.{side}"
            low, high = (self.weights.read(f"{name}_{end}").item() for end in ("min", "max"))
            return self.activation(Activation("clamp", gated=False, alpha=low, limit=high))

        return in_turn(clamp("input"), self.product(module, weight, None), clamp("output"))
