"""Every kernel in plain torch and float32: the definition that the fast back ends must match."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.interface import (
    Attention,
    Batch,
    Exchange,
    Finished,
    Forward,
    Limits,
    LogitEdits,
    Norm,
    PoolShape,
    Program,
    Routing,
    Samples,
    Sampling,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.ranking import with_top_logprobs


class _Groups(NamedTuple):
    weights: Tensor  # [row, group]
    members: Tensor  # [row, group]: whether the row is in the group


class ReferenceKernels:
    variant = "reference"

    def matrix(self, weight: Tensor | Quantized) -> Tensor:
        return weight.float() if isinstance(weight, Tensor) else weight.widened()

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> Tensor:
        return torch.stack(list(map(self.matrix, weights)))

    def replace(self, stack: Tensor, index: int, weight: Tensor) -> None:
        stack[index] = weight

    def constant(self, values: Tensor) -> Tensor:
        return values.float()

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def compile(self, forward: Forward, limits: Limits) -> Program:
        return lambda batch, previous=None: forward(batch.with_carried(previous))

    def embed(self, table: Tensor, inputs: Batch, first: int = 0) -> Tensor:
        rows = torch.from_numpy(inputs.tokens) - first
        held = (rows >= 0) & (rows < len(table))
        return table[rows * held].where(held[:, None], 0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, norm), total

    def rope_and_store(self, qkv: Tensor, layer: Attention, inputs: Batch) -> Tensor:
        _, kv_heads, _, page_size, head_dim = layer.kv.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([layer.heads, layer.heads + kv_heads], dim=1)
        for rows, positions, pages in _sequences(inputs):
            rotated = _rotate(_rms_norm(keys[rows], layer.key_norm), layer.rope[positions])
            largest = torch.finfo(layer.kv.dtype).max
            stored = torch.stack((rotated, values[rows]), dim=2).clamp(-largest, largest)
            slots = pages[positions // page_size], positions % page_size
            layer.kv[slots[0], :, :, slots[1]] = stored.to(layer.kv.dtype)
        rope = layer.rope[torch.from_numpy(inputs.positions)]
        return _rotate(_rms_norm(queries, layer.query_norm), rope).flatten(1)

    def attend(self, queries: Tensor, layer: Attention, inputs: Batch) -> Tensor:
        _, kv_heads, _, _, head_dim = layer.kv.shape
        attended = []
        for rows, positions, pages in _sequences(inputs):
            length = int(positions[-1]) + 1
            context = layer.kv[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]
            keys, values = context.float().repeat_interleave(layer.heads // kv_heads, dim=1)
            distance = positions[:, None] - torch.arange(length)
            hidden = (distance < 0) | (distance >= (layer.window or length))
            hidden |= (torch.arange(length) < layer.first_key) & (distance > 0)
            own = queries[rows].unflatten(1, (-1, head_dim))
            scores = torch.einsum("qhd,hkd->hqk", own, keys) * head_dim**-0.5
            weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)
            attended.append(torch.einsum("hqk,hkd->qhd", weights, values).flatten(1))
        return torch.cat(attended)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def output_rows(self, x: Tensor, inputs: Batch) -> Tensor:
        return x[torch.from_numpy(inputs.output_rows)]

    def top_groups(self, logits: Tensor, routing: Routing) -> _Groups:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top]
        members = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        weights = logits.softmax(dim=1) * members
        weights /= weights.sum(dim=1, keepdim=True) if routing.normalize else 1
        return _Groups(weights[:, routing.held], members[:, routing.held])

    def adapter_groups(self, slots: int, inputs: Batch, *, outputs_only: bool) -> _Groups:
        members = torch.from_numpy(inputs.adapters)[:, None] == torch.arange(slots)
        members = self.output_rows(members, inputs) if outputs_only else members
        return _Groups(members.float(), members)

    def spread(self, x: Tensor, groups: _Groups) -> Tensor:
        return x[groups.members.nonzero()[:, 0]]

    def grouped_linear(self, members: Tensor, stack: Tensor, groups: _Groups) -> Tensor:
        return torch.einsum("mi,moi->mo", members, stack[groups.members.nonzero()[:, 1]])

    def combine(self, members: Tensor, groups: _Groups, onto: Tensor | None = None) -> Tensor:
        onto = members.new_zeros(len(groups.members), members.shape[1]) if onto is None else onto
        weighted = members * groups.weights[groups.members][:, None]
        return onto.index_add(0, groups.members.nonzero()[:, 0], weighted)

    def exchange(self, function: Exchange, x: Tensor | None, width: int, inputs: Batch) -> Tensor:
        x = torch.empty(len(inputs.tokens), 0) if x is None else x
        function(x, out := x.new_empty(len(x), width))
        return out

    def join(self, left: Tensor | None, right: Tensor) -> Tensor:
        return right if left is None else torch.cat((left, right), dim=1)

    def store_states(self, x: Tensor, states: Tensor, inputs: Batch) -> None:
        (_, parts, page_size, columns), largest = states.shape, torch.finfo(states.dtype).max
        x = torch.nn.functional.pad(x, (0, parts * columns - x.shape[1])).clamp(-largest, largest)
        for rows, positions, pages in _sequences(inputs):
            own = x[rows].unflatten(1, (parts, columns)).to(states.dtype)
            states[pages[positions // page_size], :, positions % page_size] = own

    def previous_states(self, states: Tensor, width: int, inputs: Batch) -> Tensor:
        page_size, found = states.shape[2], []
        for _, positions, pages in _sequences(inputs):
            own = states[pages[(positions - 1) // page_size], :, (positions - 1) % page_size]
            found.append(own.flatten(1)[:, :width].float().where(positions[:, None] > 0, 0))
        return torch.cat(found)

    def fence(self, samples: Samples) -> Finished:
        return Finished(samples)

    def sample(self, logits: Tensor, sampling: Sampling, logit_edits: LogitEdits) -> Samples:
        steered = _steer(logits, *map(torch.from_numpy, logit_edits))
        rows = zip(*(column.tolist() for column in sampling), strict=True)
        drawn = [_draw(own, Sampling(*how)) for own, how in zip(steered, rows, strict=True)]
        tokens = torch.stack(drawn)
        samples = Samples(tokens, logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0])
        return with_top_logprobs(
            samples, logits, torch.tensor(sampling.top_logprobs).nonzero()[:, 0]
        )


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and its pages."""
    for index in range(len(batch.row_starts) - 1):
        rows = slice(*batch.row_starts[index : index + 2])
        pages = batch.pages[slice(*batch.page_starts[index : index + 2])]
        yield rows, torch.from_numpy(batch.positions[rows]), torch.from_numpy(pages)


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


def _steer(logits: Tensor, *logit_edits: Tensor) -> Tensor:
    rows, tokens, scales, offsets, mask_rows, masks = logit_edits
    steered, old, ids = logits.clone(), logits[rows, tokens], torch.arange(logits.shape[1])
    steered[rows, tokens] = torch.where(old > 0, old / scales, old * scales) + offsets
    for row, words in zip(mask_rows, masks, strict=True):
        steered[row, words[ids // 32] >> ids % 32 & 1 == 0] = -torch.inf
    return steered


def _draw(logits: Tensor, how: Any) -> Tensor:
    """An exponential race: token i wins with a probability in proportion to its weight."""
    ids = torch.arange(len(logits))
    logits = logits.masked_fill((ids < how.first_ids) | (ids >= how.end_ids), -torch.inf)
    if how.temperature == 0:
        return logits.argmax()
    weights: Tensor = ((logits - logits.max()).double() / how.temperature).exp()
    # Every cut is a threshold on the weight, so tokens that tie stay or go together.
    if 0 < how.top_k < len(weights):
        weights[weights < weights.topk(how.top_k).values[-1]] = 0
    if how.top_p < 1:
        ranked = weights.sort(descending=True).values
        weights[weights < ranked[(ranked.cumsum(0) < how.top_p * ranked.sum()).sum()]] = 0
    weights[weights < how.min_p] = 0
    return (weights / _noise(how.noise_keys, ids)).argmax()


def _noise(key: int, tokens: Tensor) -> Tensor:
    """Exponentially distributed, and a function of the key and the token alone."""
    bits = _scramble(_scramble(tokens ^ (key & 0xFFFFFFFF)) ^ (key >> 32 & 0xFFFFFFFF))
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _scramble(bits: Tensor) -> Tensor:
    """A 32-bit integer hash, with the multipliers of MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16
