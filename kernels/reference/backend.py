"""The reference's implementation of `Kernels`.

The methods are described in `interface.py`. Here `Rows` and `Matrix` are plain tensors, `Inputs`
is the `Batch` itself, and a program simply calls the forward pass.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.common.activation import Activation
from splitserve.kernels.batch import NO_ROW, NUM_ROPE_AXES, Batch, Limits
from splitserve.kernels.blocks import Block, write_blocks
from splitserve.kernels.interface import Exchange, Forward, Program
from splitserve.kernels.operands import (
    Attention,
    GroupNorm,
    Indexer,
    LatentAttention,
    Norm,
    PoolShape,
    Recurrence,
    Routing,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.reference import latent, recurrence, sampling
from splitserve.kernels.reference.common import is_among_top, sequences
from splitserve.kernels.samples import Finished, LogitEdits, Samples, Sampling


class _Groups(NamedTuple):
    """The experts or adapter slots that each row belongs to.

    A member is one row in one of its groups. Members are numbered in the order of their rows.
    """

    weights: Tensor  # [row, group]
    is_member: Tensor  # [row, group]: whether the row is in the group.

    @property
    def member_rows(self) -> Tensor:
        return self.is_member.nonzero()[:, 0]

    @property
    def member_groups(self) -> Tensor:
        return self.is_member.nonzero()[:, 1]


class ReferenceKernels:
    """The reference back end, which is written to be read and is slow."""

    variant = "reference"
    torch_device = torch.device("cpu")

    def matrix(self, weight: Tensor | Quantized) -> Tensor:
        return weight.float() if isinstance(weight, Tensor) else weight.dequantize()

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> Tensor:
        return torch.stack([self.matrix(weight) for weight in weights])

    def shared(self, name: Callable[[], str], load: Callable[[], Tensor]) -> Tensor:
        return load()

    def slots(self, shape: tuple[int, int], count: int, dtype: torch.dtype) -> Tensor:
        return self.stack([torch.zeros(shape, dtype=dtype)] * count, count)

    def pin(self, values: Tensor) -> Tensor:
        return values.clone()

    def replace(self, stack: Tensor, index: int, blocks: Sequence[Block]) -> None:
        write_blocks(stack[index], blocks)

    def constant(self, values: Tensor) -> Tensor:
        return values.float()

    def indices(self, values: Tensor) -> Tensor:
        return values.long()

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape.num_pages, shape.page_size * shape.items_per_token, dtype=dtype)

    def compile(self, forward: Forward, limits: Limits) -> Program:
        return lambda batch, previous=None: forward(batch.with_carried(previous))

    def compile_stages(self, forwards: Sequence[Forward], limits: Limits) -> list[Program]:
        return [self.compile(forward, limits) for forward in forwards]

    def table(self, num_rows: int, width: int) -> Tensor:
        return torch.zeros(num_rows, width)

    def load_rows(self, table: Tensor, inputs: Batch, otherwise: Tensor | None = None) -> Tensor:
        if otherwise is None:
            otherwise = torch.zeros(len(inputs.tokens), table.shape[1])
        if not len(inputs.table_rows):
            return otherwise
        table_rows = torch.from_numpy(inputs.table_rows)
        return table[table_rows].where(table_rows[:, None] != NO_ROW, otherwise)

    def store_rows(self, x: Tensor, table: Tensor, inputs: Batch) -> None:
        table[torch.from_numpy(inputs.table_rows)] = x

    def embed(self, table: Tensor, inputs: Batch, first: int = 0) -> Tensor:
        table_rows = torch.from_numpy(inputs.tokens) - first
        in_table = (table_rows >= 0) & (table_rows < len(table))
        embeddings = table[table_rows.where(in_table, 0)]
        return embeddings.where(in_table[:, None], 0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def scale_add(self, x: Tensor, scale: float, addend: Tensor | None = None) -> Tensor:
        return x * scale if addend is None else x * scale + addend

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, norm), total

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        groups = x.unflatten(1, (-1, norm.size))
        if norm.bias is None:
            return functional.rms_norm(groups, [norm.size], eps=norm.eps).flatten(1) * norm.weight
        normed = functional.layer_norm(groups, [norm.size], eps=norm.eps).flatten(1)
        return normed * norm.weight + norm.bias

    def qk_mean_squares(self, qkv: Tensor, query_width: int, key_width: int) -> Tensor:
        queries = qkv[:, :query_width]
        keys = qkv[:, query_width : query_width + key_width]
        return torch.stack((queries.square().mean(dim=1), keys.square().mean(dim=1)), dim=1)

    def qk_norm(
        self, qkv: Tensor, mean_squares: Tensor, query_norm: Norm, key_norm: Norm
    ) -> Tensor:
        query_width = len(query_norm.weight)
        key_end = query_width + len(key_norm.weight)
        queries, keys, values = qkv.tensor_split((query_width, key_end), dim=1)
        queries = queries * torch.rsqrt(mean_squares[:, :1] + query_norm.eps) * query_norm.weight
        keys = keys * torch.rsqrt(mean_squares[:, 1:] + key_norm.eps) * key_norm.weight
        return torch.cat((queries, keys, values), dim=1)

    def rope_and_store(self, qkv: Tensor, layer: Attention, inputs: Batch) -> Tensor:
        _, _, _, page_size, head_dim = layer.kv.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        all_positions = torch.from_numpy(inputs.positions)
        queries = _rms_norm(heads[:, : layer.num_heads], layer.query_norm)
        rope = layer.rope[all_positions]
        if layer.rope_axes is not None and len(inputs.rope_positions):
            by_axis = torch.from_numpy(inputs.rope_positions).view(-1, NUM_ROPE_AXES).long()
            rope = layer.rope.gather(0, by_axis[:, layer.rope_axes.repeat(2)])
        rotary_dim = layer.rotary_dim or head_dim
        queries = _rotate(queries, rope, rotary_dim)
        if layer.query_scales is not None:
            queries *= layer.query_scales[all_positions, None, None]
        if not layer.shares_kv:
            keys, values = heads[:, layer.num_heads :].chunk(2, dim=1)
            keys = _rotate(_rms_norm(keys, layer.key_norm), rope, rotary_dim) / layer.key_scale
            values = _rms_norm(values, layer.value_norm) / layer.value_scale
            kv = _saturate(torch.stack((keys, values), dim=2), layer.kv.dtype)
            for rows, positions, pages in sequences(inputs, in_state_pool=layer.in_state_pool):
                layer.kv[pages[positions // page_size], :, :, positions % page_size] = kv[rows]
        return queries.flatten(1)

    def attend(self, queries: Tensor, layer: Attention, inputs: Batch) -> Tensor:
        _, num_kv_heads, _, _, head_dim = layer.kv.shape
        outputs = []
        for rows, positions, pages in sequences(inputs, in_state_pool=layer.in_state_pool):
            last_keys = positions
            if layer.two_way and len(inputs.last_keys):
                last_keys = torch.from_numpy(inputs.last_keys[rows])
            length = int(last_keys[-1]) + 1
            # From [page, kv_head, K/V, token, dim] to [K/V, kv_head, position, dim].
            kv = layer.kv[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]
            keys, values = kv.float().repeat_interleave(layer.num_heads // num_kv_heads, dim=1)
            key_positions = torch.arange(length)
            distance = positions[:, None] - key_positions
            is_hidden = (key_positions > last_keys[:, None]) | (
                distance >= (layer.window or length)
            )
            is_hidden |= (key_positions < layer.first_key) & (distance > 0)
            query_heads = queries[rows].unflatten(1, (-1, head_dim))
            scores = torch.einsum("qhd,hkd->hqk", query_heads, keys) * layer.score_scale
            scores = scores.masked_fill(is_hidden, -torch.inf)
            if layer.sinks is not None:
                sinks = layer.sinks[:, None, None].expand(-1, len(positions), 1)
                scores = torch.cat((scores, sinks), dim=-1)
            weights = scores.softmax(dim=-1)[..., :length]
            outputs.append(torch.einsum("hqk,hkd->qhd", weights, values).flatten(1))
        return torch.cat(outputs) * layer.value_scale

    def rotate(self, x: Tensor, table: Tensor, head_dim: int, inputs: Batch) -> Tensor:
        heads = x.unflatten(1, (-1, head_dim))
        return _rotate(heads, table[torch.from_numpy(inputs.positions)], table.shape[1]).flatten(1)

    def store_keys(self, x: Tensor, keys: Tensor, inputs: Batch) -> None:
        page_size = keys.shape[1]
        for rows, positions, pages in sequences(inputs):
            stored = _saturate(x[rows], keys.dtype)
            keys[pages[positions // page_size], positions % page_size] = stored

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, layer: Indexer, inputs: Batch
    ) -> list[Tensor]:
        return latent.select_keys(queries, head_weights, layer, inputs)

    def attend_latent(
        self, queries: Tensor, layer: LatentAttention, selection: list[Tensor] | None, inputs: Batch
    ) -> Tensor:
        return latent.attend(queries, layer, selection, inputs)

    def recur(self, x: Tensor, layer: Recurrence, inputs: Batch) -> Tensor:
        return recurrence.recur(x, layer, inputs)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=1) if activation.gated else (x, torch.ones_like(x))
        limit = activation.limit
        match activation.kind:
            case "silu":
                return functional.silu(gate) * up
            case "gelu":
                return functional.gelu(gate) * up
            case "clamp":
                return gate.clamp(activation.alpha, limit) * up
            case "gelu_tanh":
                return functional.gelu(gate, approximate="tanh") * up
            case "clamped_silu":
                gate = gate.clamp(max=limit)
                return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-limit, limit) + 1)
            case "soft_cap":
                return limit * torch.tanh(gate / limit) * up
            case "sigmoid":
                return gate.sigmoid() * up
            case "relu2":
                return gate.relu().square() * up

    def output_rows(self, x: Tensor, inputs: Batch) -> Tensor:
        return x[torch.from_numpy(inputs.output_rows)]

    def top_groups(self, logits: Tensor, routing: Routing) -> _Groups:
        if routing.choice_bias is None:
            weights = logits.softmax(dim=1)
            scores = logits
        else:
            weights = logits.sigmoid()
            scores = weights + routing.choice_bias
        if routing.top_clusters < routing.num_clusters:
            clusters = scores.unflatten(1, (routing.num_clusters, -1))
            is_open = is_among_top(clusters.topk(2).values.sum(dim=2), routing.top_clusters)
            scores = clusters.where(is_open[..., None], -torch.inf).flatten(1)
        is_member = is_among_top(scores, routing.top_k)
        weights = weights * is_member.float()
        if routing.normalize:
            weights /= weights.sum(dim=1, keepdim=True)
        if routing.expert_scales is not None:
            weights *= routing.expert_scales
        return _Groups(
            weights=weights[:, routing.local_experts], is_member=is_member[:, routing.local_experts]
        )

    def adapter_groups(self, slots: int, inputs: Batch, *, outputs_only: bool) -> _Groups:
        is_member = torch.from_numpy(inputs.adapters)[:, None] == torch.arange(slots)
        if outputs_only:
            is_member = self.output_rows(is_member, inputs)
        return _Groups(weights=is_member.float(), is_member=is_member)

    def spread(self, x: Tensor, groups: _Groups) -> Tensor:
        return x[groups.member_rows]

    def grouped_linear(
        self, members: Tensor, stack: Tensor, groups: _Groups, bias: Tensor | None = None
    ) -> Tensor:
        products = torch.einsum("mi,moi->mo", members, stack[groups.member_groups])
        return products if bias is None else products + bias[groups.member_groups]

    def combine(self, members: Tensor, groups: _Groups, onto: Tensor | None = None) -> Tensor:
        if onto is None:
            onto = members.new_zeros(len(groups.is_member), members.shape[1])
        member_weights = groups.weights[groups.is_member]
        return onto.index_add(0, groups.member_rows, members * member_weights[:, None])

    def exchange(
        self,
        function: Exchange,
        x: Tensor | None,
        width: int,
        inputs: Batch,
        *,
        point_to_point: bool = False,
    ) -> Tensor:
        if x is None:
            x = torch.empty(len(inputs.tokens), 0)
        out = x.new_empty(len(x), width)
        function(x, out)
        return out

    def join(self, left: Tensor | None, right: Tensor) -> Tensor:
        return right if left is None else torch.cat((left, right), dim=1)

    def take(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[:, columns]

    def store_states(self, x: Tensor, states: Tensor, inputs: Batch) -> None:
        _, num_kv_heads, page_size, columns_per_head = states.shape
        padded = functional.pad(x, (0, num_kv_heads * columns_per_head - x.shape[1]))
        pieces = _saturate(padded, states.dtype).unflatten(1, (num_kv_heads, columns_per_head))
        for rows, positions, pages in sequences(inputs):
            states[pages[positions // page_size], :, positions % page_size] = pieces[rows]

    def previous_states(self, states: Tensor, width: int, inputs: Batch) -> Tensor:
        page_size = states.shape[2]
        outputs = []
        for _, positions, pages in sequences(inputs):
            previous = positions - 1
            pieces = states[pages[previous // page_size], :, previous % page_size]
            previous_rows = pieces.flatten(1)[:, :width].float()
            outputs.append(previous_rows.where(positions[:, None] > 0, 0))
        return torch.cat(outputs)

    def fence(self, samples: Samples) -> Finished:
        return Finished(samples)

    def sample(self, logits: Tensor, settings: Sampling, logit_edits: LogitEdits) -> Samples:
        return sampling.sample(logits, settings, logit_edits)


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, rope: Tensor, rotary_dim: int) -> Tensor:
    """Apply rope to `[row, head, dim]`, given each row's entry of the table."""
    cos, sin = rope[:, None].tensor_split(2, dim=-1)
    low_dims = torch.arange(cos.shape[-1])
    high_dims = low_dims + rotary_dim // 2
    low = heads[..., low_dims]
    high = heads[..., high_dims]
    rotated = heads.clone()
    rotated[..., low_dims] = low * cos - high * sin
    rotated[..., high_dims] = high * cos + low * sin
    return rotated


def _saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype`. A value that is too large for it becomes its largest finite value."""
    max_value = torch.finfo(dtype).max
    return x.clamp(-max_value, max_value).to(dtype)
