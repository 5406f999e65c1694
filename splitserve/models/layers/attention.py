"""A layer's attention: its projections, its norms and rope, and its part of the KV pool."""

from collections.abc import Hashable
from functools import partial

import torch

from splitserve.common.activation import Activation
from splitserve.kernels.interface import Rows
from splitserve.kernels.operands import Attention, Norm
from splitserve.models.layers.step import Step
from splitserve.models.loading import mixer_projections
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.names import layer_name
from splitserve.models.rope import query_scales
from splitserve.models.spec import AttentionSpec

_GATE = Activation("sigmoid")


class SelfAttention:
    """One rank's heads of a layer's attention."""

    def __init__(
        self,
        loader: Loader,
        layer: str,
        spec: AttentionSpec,
        component: Hashable,
        *,
        num_inputs: int = 1,
        first_key: int = 0,
    ) -> None:
        """Load the attention of a layer, whose keys and values have the name `component` in a page.

        Its input is `num_inputs` hidden states, concatenated. EAGLE-3 has two.
        """
        module = f"{layer}.{spec.module}"
        shard = loader.shard
        self._hidden_size = loader.spec.hidden_size
        self._spec = spec
        self._tp_size = shard.tp_size
        qkv, output = mixer_projections.of_attention(
            layer, spec, self._hidden_size, shard, num_inputs
        )
        self._qkv = loader.linear(qkv, has_bias=spec.qkv_bias)
        self._output = loader.linear(output, has_bias=spec.output_bias)

        shares_kv = spec.kv_source is not None
        self._component = component if spec.kv_source is None else spec.kv_source
        kv_layer = layer if spec.kv_source is None else layer_name(spec.kv_source)
        key_scale, value_scale = loader.kv_scales(f"{kv_layer}.{spec.module}")

        query_norm = None
        key_norm = None
        self._norms_of_all_heads: tuple[Norm, Norm] | None = None
        if spec.qk_norm == "each_head":
            query_norm = loader.norm(f"{module}.q_norm", spec.head_dim)
            key_norm = None if shares_kv else loader.norm(f"{module}.k_norm", spec.head_dim)
        elif spec.qk_norm == "all_heads":
            query, key, _ = qkv
            self._norms_of_all_heads = (
                loader.norm(f"{module}.q_norm", query.out_features, query.rows),
                loader.norm(f"{module}.k_norm", key.out_features, key.rows),
            )
        heads = shard.heads(spec)
        self._gate_columns = None
        if spec.output_gate:
            columns = torch.arange(sum(len(projection.rows) for projection in qkv))
            num_gated = len(qkv[0].rows)
            queries, gates = columns[:num_gated].view(len(heads), 2, -1).unbind(1)
            self._gate_columns = loader.kernels.indices(gates.flatten())
            qkv_columns = torch.cat((queries.flatten(), columns[num_gated:]))
            self._qkv_columns = loader.kernels.indices(qkv_columns)
        sinks = loader.vector(f"{module}.sinks", spec.num_heads, heads) if spec.sinks else None
        scales = None
        if spec.rope and spec.rope.query_scaling:
            scales = loader.kernels.constant(query_scales(spec.rope.query_scaling, loader.context))
        self._operands_for = partial(
            Attention,
            num_heads=len(heads),
            rope=loader.rope_table(spec.rope),
            rotary_dim=spec.rope.rotary_dim if spec.rope else None,
            window=spec.window,
            first_key=first_key,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=loader.plain_norm(spec.head_dim) if spec.value_norm else None,
            query_scales=scales,
            scale=spec.scale,
            sinks=sinks,
            key_scale=key_scale,
            value_scale=value_scale,
            shares_kv=shares_kv,
        )

    def store(self, step: Step, x: Rows) -> None:
        """Write the rows' keys and values to the pool."""
        self._queries(step, self._qkv(step, x), self._operands(step))

    def mix(self, step: Step, x: Rows) -> Rows:
        """Store the rows' keys and values, and return the outputs of this rank's heads."""
        kernels = step.kernels
        operands = self._operands(step)
        projected = self._qkv(step, x)
        heads = kernels.attend(self._queries(step, projected, operands), operands, step.inputs)
        if self._gate_columns is None:
            return heads
        gates = kernels.take(projected, self._gate_columns)
        return kernels.activate(kernels.join(gates, heads), _GATE)

    def project(self, step: Step, heads: Rows) -> Rows:
        """Turn the outputs of the heads of all ranks into a hidden state."""
        return step.all_reduce(self._output(step, heads), self._hidden_size)

    def _operands(self, step: Step) -> Attention:
        return self._operands_for(
            kv=step.layout.keys_and_values(step.pools, self._component),
            in_state_pool=step.layout.is_in_state_pool(self._component),
            rope_axes=step.images.rope_axes if step.images else None,
            two_way=bool(step.images and step.images.is_two_way(self._spec)),
        )

    def _queries(self, step: Step, qkv: Rows, operands: Attention) -> Rows:
        """Store the keys and values of some projected rows, and return their rotated queries."""
        if self._gate_columns is not None:
            qkv = step.kernels.take(qkv, self._qkv_columns)
        if self._norms_of_all_heads:
            qkv = self._norm_all_heads(step, qkv, *self._norms_of_all_heads)
        return step.kernels.rope_and_store(qkv, operands, step.inputs)

    def _norm_all_heads(self, step: Step, qkv: Rows, query_norm: Norm, key_norm: Norm) -> Rows:
        kernels = step.kernels
        mean_squares = kernels.qk_mean_squares(qkv, len(query_norm.weight), len(key_norm.weight))
        # Each rank has equally many heads, and each head is on equally many ranks.
        mean_squares = step.scale(step.all_reduce(mean_squares, 2), 1 / self._tp_size)
        return kernels.qk_norm(qkv, mean_squares, query_norm, key_norm)
