"""The one decoder behind Llama, Mistral, Qwen2 and Qwen3."""

from typing import Protocol

import torch

from splitserve.kernels.interface import Attention, Inputs, Kernels, PoolShape, Rows
from splitserve.kernels.quantized import Code
from splitserve.models.layers import Loader
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import EMBEDDING, Weights


class Observer(Protocol):
    """Is shown hidden states as they are computed."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs it wants. The number of layers stands for the output head."""

    def observe(self, pool: torch.Tensor, states: Rows, inputs: Inputs) -> None: ...


def pool_shape(spec: ModelSpec, pages: int, page_size: int) -> PoolShape:
    return PoolShape(pages, spec.kv_heads, spec.layers, 2, page_size, spec.head_dim)


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        context: int,
        code: Code | None = None,
    ) -> None:
        self.spec, self.kernels, self.context, self.code = spec, kernels, context, code
        loader = Loader(spec, weights, kernels, code)
        names = [f"model.layers.{index}" for index in range(spec.layers)]
        self.embedding = loader.table(EMBEDDING)
        self._layers = [(loader.norm(f"{n}.input_layernorm"), loader.layer(n)) for n in names]
        self._final_norm = loader.norm("model.norm")
        self.head = self.embedding if spec.tied_embeddings else loader.table("lm_head")
        self._rope = kernels.constant(rope_table(spec, context))

    def forward(self, pool: torch.Tensor, inputs: Inputs, observer: Observer | None = None) -> Rows:
        """Write the batch's keys and values to the pool, and return its output rows' logits."""
        k, taps, end = self.kernels, observer.taps if observer else (), self.spec.layers
        x, residual, states = k.embed(self.embedding, inputs), None, None
        for index, (norm, layer) in enumerate(self._layers):
            attention = Attention(
                pool[:, :, index],
                self.spec.heads,
                self._rope,
                self.spec.windows[index],
                layer.query_norm,
                layer.key_norm,
            )
            x, residual = k.add_rms_norm(x, residual, norm)
            if index in taps:
                states = k.join(states, residual)
            x = k.rope_and_store(k.linear(x, *layer.qkv), attention, inputs)
            x = k.attend(x, attention, inputs)
            if index == end - 1 and end not in taps:  # The other rows have nothing more to store.
                x, residual = k.output_rows(x, inputs), k.output_rows(residual, inputs)
            x, residual = layer.after_attention(k, x, residual)
        x, _ = k.add_rms_norm(x, residual, self._final_norm)
        if end in taps:
            states, x = k.join(states, x), k.output_rows(x, inputs)
        if observer:
            observer.observe(pool, states, inputs)
        return k.linear(x, self.head)
