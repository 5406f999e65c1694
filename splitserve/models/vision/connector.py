"""Turns the hidden states of each token's patches into a row of the decoder's width."""

from torch import Tensor

from splitserve.common.activation import Activation
from splitserve.models.vision.modules import Module, Modules, in_turn
from splitserve.models.vision.spec import TOWER, ConnectorSpec, LinearSpec, VisionSpec

_GELU = Activation("gelu", gated=False)


class Connector:
    """A connector's weights. `project` takes the patches side by side, or else their `pool`."""

    def __init__(self, modules: Modules, tower: VisionSpec, spec: ConnectorSpec) -> None:
        self.spec = spec
        width = tower.connector_width(spec)
        steps = [modules.norm(spec.norm, width)]
        for linear in spec.linears:
            steps += [_load_linear(modules, linear, width), modules.activation(_GELU)]
            width = linear.out_features
        self.project = in_turn(*steps[:-1])
        names = ("std_bias", "std_scale") if spec.standardizes else ()
        self._standard = [
            modules.kernels.constant(modules.weights.read(f"{TOWER}.{name}", tower.hidden_size))
            for name in names
        ]

    def pool(self, patches: Tensor) -> Tensor:
        """Return the average of each token's patches, from `[token, patch, column]`."""
        # One addition after another, so that the number of tokens cannot change their order.
        first, *others = patches.unbind(1)
        pooled = sum(others, first) * (self.spec.scale / patches.shape[1])
        if not self._standard:
            return pooled
        bias, scale = self._standard
        return (pooled - bias) * scale


def _load_linear(modules: Modules, spec: LinearSpec, in_features: int) -> Module:
    if spec.is_bare:
        weight = modules.weights.read(spec.module, in_features, spec.out_features)
        return modules.product(spec.module, weight.T.contiguous(), None)
    return modules.linear([(spec.module, spec.out_features)], in_features, bias=spec.bias)
