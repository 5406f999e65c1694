"""A transformer layer, and how its parts are loaded from transformers' tensor names."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.kernels.interface import Kernels, Matrix, Norm, Rows
from splitserve.kernels.quantized import Code, Quantized
from splitserve.models.quantize import quantize
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import EMBEDDING, Weights


class Linear(NamedTuple):
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    """All but its first norm, which drafters do in their own ways."""

    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    def after_attention(self, k: Kernels, x: Rows, residual: Rows) -> tuple[Rows, Rows]:
        """The layer's output is the sum of the two results."""
        x, residual = k.add_rms_norm(k.linear(x, *self.output), residual, self.mlp_norm)
        return k.linear(k.silu_mul(k.linear(x, *self.gate_up)), *self.down), residual


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    code: Code | None = None  # what matrices are quantized to

    def layer(self, name: str, inputs: int = 1) -> Layer:
        """Its attention takes this many hidden states, side by side."""
        spec, attention, mlp = self.spec, f"{name}.self_attn", f"{name}.mlp"
        hidden, inner = spec.hidden, spec.intermediate
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            qkv=self.linear(f"{attention}.", inputs * hidden, spec.qkv_bias, **qkv),
            query_norm=self.norm(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=self.linear(f"{attention}.", queries, spec.output_bias, o_proj=hidden),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            gate_up=self.linear(f"{mlp}.", hidden, spec.mlp_bias, gate_proj=inner, up_proj=inner),
            down=self.linear(f"{mlp}.", inner, spec.mlp_bias, down_proj=hidden),
        )

    def linear(self, prefix: str, depth: int, biased: bool, **widths: int) -> Linear:
        """Projections of the same input, joined into one."""
        modules, weights = {prefix + name: width for name, width in widths.items()}, self.weights
        matrix = _joined(prefix, [weights.matrix(name, n, depth) for name, n in modules.items()])
        if not biased:
            return Linear(self.matrix(matrix), None)
        bias = torch.cat([weights.read(f"{name}.bias", n) for name, n in modules.items()])
        return Linear(self.matrix(matrix), self.kernels.constant(bias))

    def table(self, module: str, rows: int | None = None) -> Matrix:
        """An embedding or an output head. Four bits would cost these far more than they save."""
        shape = rows or self.spec.vocabulary, self.spec.hidden
        weight = self.weights.matrix(module, *shape)
        if module == EMBEDDING and isinstance(weight, Quantized):
            weight = weight.widened().to(self.weights.dtype)
        return replace(self, code="int8" if self.code else None).matrix(weight)

    def matrix(self, weight: Tensor | Quantized) -> Matrix:
        if self.code and isinstance(weight, Tensor):
            weight = quantize(weight, self.code)
        return self.kernels.matrix(weight)

    def norm(self, module: str, width: int | None = None) -> Norm:
        weight = self.weights.read(f"{module}.weight", width or self.spec.hidden)
        return Norm(self.kernels.constant(weight), self.spec.norm_eps)


def _joined(prefix: str, parts: list[Tensor | Quantized]) -> Tensor | Quantized:
    packed = [part for part in parts if isinstance(part, Quantized)]
    if not packed:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    kinds = {(p.code, p.group, None if p.order is None else (*p.order.tolist(),)) for p in packed}
    if len(packed) < len(parts) or len(kinds) > 1:
        raise StartupError(f"the projections of {prefix}* are not quantized alike")
    names = "codes", "zeros", "scales"
    codes, zeros, scales = (torch.cat([getattr(part, name) for part in packed]) for name in names)
    return replace(packed[0], codes=codes, zeros=zeros, scales=scales)
