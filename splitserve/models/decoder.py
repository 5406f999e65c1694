"""The one decoder behind Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from splitserve.kernels.interface import Attention, Inputs, Kernels, Matrix, Norm, PoolShape, Rows
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import EMBEDDING, Weights


class Linear(NamedTuple):
    weight: Matrix
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


def pool_shape(spec: ModelSpec, pages: int, page_size: int) -> PoolShape:
    return PoolShape(pages, spec.kv_heads, spec.layers, 2, page_size, spec.head_dim)


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, context: int) -> None:
        self.spec, self._kernels = spec, kernels
        loader = _Loader(spec, weights, kernels)
        self._embedding = loader.table(EMBEDDING)
        self._layers = [loader.layer(f"model.layers.{index}") for index in range(spec.layers)]
        self._final_norm = loader.norm("model.norm", spec.hidden)
        self._head = self._embedding if spec.tied_embeddings else loader.table("lm_head.weight")
        self._rope = kernels.constant(rope_table(spec, context))

    def forward(self, pool: torch.Tensor, inputs: Inputs) -> Rows:
        """Write the batch's keys and values to the pool, and return its output rows' logits."""
        k = self._kernels
        x, residual = k.embed(self._embedding, inputs), None
        for index, layer in enumerate(self._layers):
            attention = self._attention(pool, index)
            x, residual = k.add_rms_norm(x, residual, layer.attention_norm)
            x = k.rope_and_store(k.linear(x, *layer.qkv), attention, inputs)
            x = k.linear(k.attend(x, attention, inputs), *layer.output)
            x, residual = k.add_rms_norm(x, residual, layer.mlp_norm)
            x = k.linear(k.silu_mul(k.linear(x, *layer.gate_up)), *layer.down)
        x, _ = k.add_rms_norm(x, residual, self._final_norm)
        return k.linear(k.output_rows(x, inputs), self._head)

    def _attention(self, pool: torch.Tensor, index: int) -> Attention:
        layer, heads, window = self._layers[index], self.spec.heads, self.spec.windows[index]
        kv = pool[:, :, index]
        return Attention(kv, heads, self._rope, window, layer.query_norm, layer.key_norm)


@dataclass(frozen=True)
class _Loader:
    """Maps transformers' tensor names to the decoder's parts."""

    spec: ModelSpec
    weights: Weights
    kernels: Kernels

    def layer(self, name: str) -> Layer:
        spec, attention, mlp = self.spec, f"{name}.self_attn", f"{name}.mlp"
        hidden, inner = spec.hidden, spec.intermediate
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=self.linear(attention, hidden, spec.qkv_bias, q=queries, k=keys, v=keys),
            query_norm=self.norm(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=self.linear(attention, queries, spec.output_bias, o=hidden),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self.linear(mlp, hidden, spec.mlp_bias, gate=inner, up=inner),
            down=self.linear(mlp, inner, spec.mlp_bias, down=hidden),
        )

    def linear(self, module: str, depth: int, biased: bool, **widths: int) -> Linear:
        """Projections of the same input, joined into one."""

        def joined(kind: str, *rest: int) -> torch.Tensor:
            names = {f"{module}.{part}_proj.{kind}": width for part, width in widths.items()}
            return torch.cat([self.weights.read(name, n, *rest) for name, n in names.items()])

        bias = self.kernels.constant(joined("bias")) if biased else None
        return Linear(self.kernels.matrix(joined("weight", depth)), bias)

    def table(self, name: str) -> Matrix:
        return self.kernels.matrix(self.weights.read(name, self.spec.vocabulary, self.spec.hidden))

    def norm(self, module: str, width: int) -> Norm:
        weight = self.kernels.constant(self.weights.read(f"{module}.weight", width))
        return Norm(weight, self.spec.norm_eps)
