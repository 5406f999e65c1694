"""The one decoder behind every supported family, as one rank runs it."""

from functools import partial
from typing import Protocol

import torch

from splitserve.kernels.interface import Attention, Groups, Inputs, PoolShape, Rows
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import EMBEDDING
from splitserve.models.rope import rope_table
from splitserve.models.shard import Collectives, Shard
from splitserve.models.spec import ModelSpec


class Observer(Protocol):
    """Is shown hidden states as they are computed."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs it wants. The number of layers stands for the output head."""

    def observe(self, pool: torch.Tensor, states: Rows, inputs: Inputs) -> None: ...


def pool_shape(
    spec: ModelSpec, pages: int, page_size: int, shard: Shard | None = None
) -> PoolShape:
    shard = shard or Shard()
    heads, layers = len(shard.kv_heads(spec)), len(shard.layers(spec))
    return PoolShape(pages, heads, layers, 2, page_size, spec.head_dim)


class Decoder:
    def __init__(self, loader: Loader, context: int, links: Collectives | None = None) -> None:
        """`links` are needed unless the loader's shard is the whole model."""
        spec, shard = loader.spec, loader.shard
        self.spec = spec
        self.kernels = loader.kernels
        self.context = context
        self.code = loader.code
        self._shard, self._slots, self._links = shard, loader.slots, links
        self._layers = {
            index: (
                loader.norm(f"model.layers.{index}.input_layernorm"),
                loader.layer(f"model.layers.{index}", sparse=spec.is_sparse(index)),
            )
            for index in shard.layers(spec)
        }
        self._first, self._last = shard.stage == 0, shard.stage == shard.pp - 1
        if self._first or (self._last and spec.tied_embeddings):
            self.embedding = loader.table(EMBEDDING)
        if self._last:
            self._final_norm = loader.norm("model.norm")
            self.head = self.embedding if spec.tied_embeddings else loader.table("lm_head")
        self._rope = self.kernels.constant(rope_table(spec, context))

    def forward(self, pool: torch.Tensor, inputs: Inputs, observer: Observer | None = None) -> Rows:
        """Write the batch's keys and values to the pool, and return its output rows' logits.

        On other ranks than the first, the logits have no columns.
        """
        k, taps, end = self.kernels, observer.taps if observer else (), self.spec.layers
        (x, residual), states = self._input(inputs), None
        adapters, summed = self._adapters(inputs, False), partial(self._summed, inputs=inputs)
        for place, (index, (norm, layer)) in enumerate(self._layers.items()):
            attention = Attention(
                pool[:, :, place],
                self.spec.heads // self._shard.tp,
                self._rope,
                self.spec.windows[index],
                layer.query_norm,
                layer.key_norm,
            )
            x, residual = k.add_rms_norm(x, residual, norm)
            if index in taps:
                states = k.join(states, residual)
            x = k.rope_and_store(layer.qkv(k, x, adapters), attention, inputs)
            x = k.attend(x, attention, inputs)
            if index == end - 1 and end not in taps:  # The other rows have nothing more to store.
                x, residual = k.output_rows(x, inputs), k.output_rows(residual, inputs)
                adapters = self._adapters(inputs, True)
            x = summed(layer.output(k, x, adapters))
            x, residual = k.add_rms_norm(x, residual, layer.mlp_norm)
            x = summed(layer.mlp(k, x, adapters))
        if self._links and not self._last:
            k.exchange(self._links.send, x, 0, inputs)
            return k.exchange(self._links.send, residual, 0, inputs)
        x, _ = k.add_rms_norm(x, residual, self._final_norm)
        if end in taps:
            states, x = k.join(states, x), k.output_rows(x, inputs)
        if observer:
            observer.observe(pool, states, inputs)
        return self._gathered(k.linear(x, self.head), inputs)

    def _input(self, inputs: Inputs) -> tuple[Rows, Rows | None]:
        """The first layer's input is their sum."""
        k, spec = self.kernels, self.spec
        if self._links and not self._first:
            receive = partial(k.exchange, self._links.receive, None, spec.hidden, inputs)
            return receive(), receive()
        own = k.embed(self.embedding, inputs, self._shard.vocabulary(spec).start)
        return self._summed(own, inputs), None

    def _adapters(self, inputs: Inputs, outputs_only: bool) -> Groups | None:
        if not self._slots:
            return None
        return self.kernels.adapter_groups(self._slots.count, inputs, outputs_only=outputs_only)

    def _summed(self, x: Rows, inputs: Inputs) -> Rows:
        if not self._links or self._shard.tp == 1:
            return x
        return self.kernels.exchange(self._links.all_reduce, x, self.spec.hidden, inputs)

    def _gathered(self, logits: Rows, inputs: Inputs) -> Rows:
        if not self._links or self._shard.tp == 1:
            return logits
        width = 0 if self._shard.index else self.spec.vocabulary
        return self.kernels.exchange(self._links.gather, logits, width, inputs)
