"""Loads a rank's part of each layer, from transformers' tensor names."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.kernels.interface import Kernels, Matrix, Norm, Routing, Stack
from splitserve.kernels.quantized import QuantFormat, Quantized
from splitserve.models.layers import Experts, Layer, Linear, Mlp
from splitserve.models.loading import projections
from splitserve.models.loading.projections import Joined, Projection
from splitserve.models.loading.weights import EMBEDDING, Weights, cut
from splitserve.models.lora.slots import AdapterSlots
from splitserve.models.quantization.quantize import GROUPS, quantize
from splitserve.models.shard import Shard
from splitserve.models.spec import ExpertSpec, ModelSpec


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    code: QuantFormat | None = None  # what matrices are quantized to
    shard: Shard = field(default_factory=Shard)
    slots: AdapterSlots | None = None

    def layer(self, name: str, inputs: int = 1, *, sparse: bool = False) -> Layer:
        """Its attention takes this many hidden states, side by side."""
        spec, attention = self.spec, f"{name}.self_attn"
        qkv, output = projections.of_attention(attention, spec, self.shard, inputs)
        return Layer(
            qkv=self.linear(qkv, spec.qkv_bias),
            query_norm=self.norm(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=self.linear(output, spec.output_bias),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp=self._experts(name, spec.experts) if sparse and spec.experts else self._mlp(name),
        )

    def linear(self, joined: Joined, biased: bool) -> Linear:
        matrix, bias = self.kernels.matrix(self._weight(joined)), None
        # Where ranks add up their products, only the first adds the bias.
        if biased and not joined[0].columns.start:
            parts = (self.weights.read(f"{p.module}.bias", p.width)[p.rows] for p in joined)
            bias = self.kernels.constant(torch.cat(list(parts)))
        return Linear(matrix, bias, self.slots.add(joined) if self.slots else None)

    def table(self, module: str, rows: int | None = None) -> Matrix:
        """An embedding or an output head. Four bits would cost these far more than they save."""
        table = projections.whole(module, rows or self.spec.vocabulary, self.spec.hidden)
        own = table if rows else table._replace(rows=self.shard.vocabulary(self.spec))
        weight = self.weights.matrix(own)
        if module == EMBEDDING and isinstance(weight, Quantized):
            weight = weight.widened().to(self.weights.dtype)
        return replace(self, code="int8" if self.code else None).matrix(weight)

    def matrix(self, weight: Tensor | Quantized) -> Matrix:
        return self.kernels.matrix(self._coded(weight))

    def norm(self, module: str, width: int | None = None) -> Norm:
        weight = self.weights.read(f"{module}.weight", width or self.spec.hidden)
        return Norm(self.kernels.constant(weight), self.spec.norm_eps)

    def _mlp(self, layer: str) -> Mlp:
        spec, inner = self.spec, self.spec.intermediate
        both = projections.of_mlp(f"{layer}.mlp", spec.hidden, inner, self.shard.inner(inner))
        return Mlp(*(self.linear(joined, spec.mlp_bias) for joined in both))

    def _experts(self, layer: str, experts: ExpertSpec) -> Experts:
        name, hidden = f"{layer}.{experts.block}", self.spec.hidden
        held, own = self.shard.experts(experts.count), self.shard.expert_inner(experts.inner)
        each = [
            projections.of_mlp(f"{name}.experts.{n}", hidden, experts.inner, own, experts.modules)
            for n in held
        ]
        # The router is small, and its rounding would change which experts are chosen.
        router = self.weights.matrix(projections.whole(f"{name}.gate", experts.count, hidden))
        routing = Routing(experts.top, experts.normalize, held)
        return Experts(
            self.kernels.matrix(router), routing, *map(self._stack, zip(*each, strict=True))
        )

    def _stack(self, experts: tuple[Joined, ...]) -> Stack:
        kinds = set()

        def load(joined: Joined) -> Tensor | Quantized:
            weight, module = self._weight(joined), joined[0].module
            if isinstance(weight, Quantized) and weight.order is not None:
                raise StartupError(f"{module}: experts with desc_act are not implemented")
            kinds.add(_kind(weight))
            if len(kinds) > 1:
                raise StartupError(f"{module} is not quantized like the experts before it")
            return weight

        return self.kernels.stack(map(load, experts), len(experts))

    def _coded(self, weight: Tensor | Quantized) -> Tensor | Quantized:
        return quantize(weight, self.code) if self.code and isinstance(weight, Tensor) else weight

    def _block(self, part: Projection) -> Tensor | Quantized:
        """Groups are quantized whole, so that a weight is the same at any --tp-size."""
        if not self.code:
            return self.weights.matrix(part)
        own, group = part.columns, GROUPS[self.code]
        first = own.start - own.start % group
        wider = range(first, min(own.stop + -own.stop % group, part.depth))
        weight = self._coded(self.weights.matrix(part._replace(columns=wider)))
        assert isinstance(weight, Quantized)
        columns = range(own.start - first, own.stop - first)
        return cut(weight, part._replace(rows=range(len(part.rows)), columns=columns))

    def _weight(self, joined: Joined) -> Tensor | Quantized:
        parts = list(map(self._block, joined))
        if len(set(map(_kind, parts))) > 1:
            raise StartupError(f"{joined[0].module} and its neighbours are not quantized alike")
        if not (packed := [part for part in parts if isinstance(part, Quantized)]):
            return torch.cat([part for part in parts if isinstance(part, Tensor)])
        names = "codes", "zeros", "scales"
        codes, zeros, scales = (torch.cat([getattr(part, n) for part in packed]) for n in names)
        return replace(packed[0], codes=codes, zeros=zeros, scales=scales)


def _kind(weight: Tensor | Quantized) -> object:
    if isinstance(weight, Tensor):
        return None
    return weight.code, weight.group, None if weight.order is None else (*weight.order.tolist(),)
