"""One layer of a vision tower, in the two halves between which all patches must meet."""

from functools import partial

import torch
from torch import Tensor

from splitserve.kernels.interface import Inputs, Rows
from splitserve.kernels.operands import Attention
from splitserve.models.vision.modules import Modules, in_turn
from splitserve.models.vision.spec import VisionSpec


class VisionLayer:
    """A layer's weights. Every patch must go through `store` before any goes through `finish`."""

    def __init__(
        self, modules: Modules, tower: VisionSpec, index: int, *, kv: Tensor, rope: Tensor
    ) -> None:
        """Load a layer that keeps its keys and values in `kv`."""
        spec = tower.layer
        name = f"{tower.layers}.{index}."
        hidden_size = tower.hidden_size
        self._kernels = modules.kernels
        linear = partial(modules.linear, bias=spec.bias, is_clipped=spec.is_clipped)
        norm = partial(modules.norm, size=hidden_size, parent=name)

        # Our rope pairs a head's first half with its second, so the middle quarters change places.
        dims = torch.arange(spec.head_dim)
        head_counts = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
        orders = []
        if spec.rope_by_halves:
            dims = dims.view(4, -1)[[0, 2, 1, 3]].flatten()
            starts = [torch.arange(count)[:, None] * spec.head_dim for count in head_counts[:2]]
            orders = [(start + dims).flatten() for start in starts]
        sizes = [count * spec.head_dim for count in head_counts]
        stored_sizes = sizes if len(spec.qkv) > 1 else [sum(sizes)]
        qkv = [(name + module, size) for module, size in zip(spec.qkv, stored_sizes, strict=True)]
        self._qkv = in_turn(norm(spec.attention_norms[0]), linear(qkv, hidden_size, orders=orders))
        self._output = in_turn(
            linear([(name + spec.output, hidden_size)], sizes[0]), norm(spec.attention_norms[1])
        )
        self._mlp = in_turn(
            norm(spec.mlp_norms[0]),
            linear([(name + module, spec.intermediate_size) for module in spec.up], hidden_size),
            modules.activation(spec.activation),
            linear([(name + spec.down, hidden_size)], spec.intermediate_size),
            norm(spec.mlp_norms[1]),
        )
        head_norms = [
            modules.rms_norm(name + module, spec.head_dim, order=dims)
            for module in spec.qk_norms or ()
        ]
        self._attention = Attention(
            kv=kv,
            num_heads=spec.num_heads,
            rope=rope,
            two_way=True,
            scale=spec.scale,
            query_norm=head_norms[0] if head_norms else None,
            key_norm=head_norms[1] if head_norms else None,
            value_norm=modules.rms_norm(None, spec.head_dim) if head_norms else None,
        )

    def store(self, x: Rows, inputs: Inputs) -> Rows:
        """Store the keys and values of some hidden states, and return their queries."""
        return self._kernels.rope_and_store(self._qkv(x), self._attention, inputs)

    def finish(self, x: Rows, queries: Rows, inputs: Inputs) -> Rows:
        """Return the layer's output for some hidden states and their queries."""
        kernels = self._kernels
        heads = kernels.attend(queries, self._attention, inputs)
        x = kernels.scale_add(self._output(heads), 1.0, x)
        return kernels.scale_add(self._mlp(x), 1.0, x)
