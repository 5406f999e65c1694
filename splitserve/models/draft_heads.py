"""Drafters that work from the target's hidden states: EAGLE, EAGLE-3 and Medusa.

The target keeps a state for each token in its pages, in layers after its own. So states are
cached and moved like keys and values. A drafter reads the state before its token's, and leaves
its own for its next step, which the target overwrites when it checks that token.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.kernels.interface import Attention, Inputs, Norm, Rows
from splitserve.models.decoder import Decoder, Observer
from splitserve.models.layers import Linear
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.projections import whole
from splitserve.models.loading.weights import StoredWeights
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.pretrained import checkpoint

ALGORITHMS = "EAGLE", "EAGLE3", "MEDUSA"
# Copies of the target's own, and what the others imply.
_NEEDLESS = re.compile(r"embed_tokens\.weight|lm_head\.weight|t2d|inv_freq")

Draft: TypeAlias = Callable[[Tensor, Inputs], Rows]
"""From the pool and a token to the logits of the next."""


class DraftHead(Observer, Protocol):
    ids: Tensor | None  # the token of each logit, if it has only some

    def forwards(self, most: int) -> list[Draft]:
        """For each token of a draft."""


def extra_layers(algorithm: str | None, spec: ModelSpec, kv_dtype: torch.dtype) -> int:
    """Of the pool: EAGLE's keys and values, and then the states, which are always float16."""
    if algorithm not in ALGORITHMS:
        return 0
    return (algorithm != "MEDUSA") + -(-_part_width(spec) // (spec.head_dim * kv_dtype.itemsize))


def load_head(algorithm: str, folder: Path, weights: StoredWeights, target: Decoder) -> DraftHead:
    kinds: dict[str, Callable[..., DraftHead]] = {
        "EAGLE": _Eagle,
        "EAGLE3": _Eagle3,
        "MEDUSA": _Medusa,
    }
    try:
        head = kinds[algorithm](folder, weights, target)
        for name in sorted(weights.unread):
            if not _NEEDLESS.search(name):
                raise StartupError(f"it has a tensor named {name}, which is not implemented")
    except StartupError as error:
        raise StartupError(f"{folder} is no {algorithm} head for this model: {error}") from error
    return head


def _part_width(spec: ModelSpec) -> int:
    return -(-spec.hidden // spec.kv_heads)


def _states(pool: Tensor, first_layer: int, spec: ModelSpec) -> Tensor:
    shape = pool.shape[4], _part_width(spec)
    halves = pool[:, :, first_layer:].flatten(2).view(torch.float16)
    return halves[:, :, : shape[0] * shape[1]].view(*pool.shape[:2], *shape)


class _Medusa:
    """Each head guesses one token further from the same state."""

    ids: Tensor | None = None

    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        self._spec, self._k, self.taps = target.spec, target.kernels, (target.spec.layers,)
        loader = Loader(target.spec, weights, target.kernels, target.code)
        # Published configs understate the number of heads, so the tensors are counted.
        blocks = _count(lambda block: f"0.{block}.linear.weight" in weights.names)
        heads = _count(lambda head: f"{head}.{blocks}.weight" in weights.names) or 1
        self._heads = [
            (
                [_silu_block(loader, f"{h}.{b}.linear") for b in range(blocks)],
                loader.table(f"{h}.{blocks}"),
            )
            for h in range(heads)
        ]
        self._any_norm = Norm(target.kernels.constant(torch.ones(target.spec.hidden)), 1.0)

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        self._k.store_states(states, _states(pool, self._spec.layers, self._spec), inputs)

    def forwards(self, most: int) -> list[Draft]:
        return [partial(self._forward, depth) for depth in range(min(most, len(self._heads)))]

    def _forward(self, depth: int, pool: Tensor, inputs: Inputs) -> Rows:
        k, spec, (blocks, head) = self._k, self._spec, self._heads[depth]
        x = k.previous_states(_states(pool, spec.layers, spec), spec.hidden, inputs)
        self.observe(pool, x, inputs)
        for block in blocks:
            _, x = k.add_rms_norm(k.silu_mul(block(k, x)), x, self._any_norm)
        return k.linear(k.output_rows(x, inputs), head)


def _count(present: Callable[[int], bool]) -> int:
    return len(list(takewhile(present, count())))


def _silu_block(loader: Loader, module: str) -> Linear:
    """A gate, with a second half that is always 1."""
    hidden = loader.spec.hidden
    weight = loader.weights.read(f"{module}.weight", hidden, hidden)
    bias = loader.weights.read(f"{module}.bias", hidden)
    matrix = loader.matrix(torch.cat((weight, torch.zeros_like(weight))))
    return Linear(matrix, loader.kernels.constant(torch.cat((bias, torch.ones_like(bias)))))


class _OneLayer:
    """A layer over each token and the state before it. The first token has none, and is hidden."""

    def __init__(
        self, folder: Path, weights: StoredWeights, target: Decoder, layer: str, inputs: int
    ) -> None:
        self._target, self._k, spec = target, target.kernels, load_spec(folder)
        for name in ("hidden", "kv_heads", "head_dim", "vocabulary"):
            if (own := getattr(spec, name)) != (theirs := getattr(target.spec, name)):
                raise StartupError(f"its {name} is {own}, and the model's {theirs}")
        spec = replace(spec, qkv_bias=f"{layer}.self_attn.q_proj.bias" in weights.names)
        self._loader = Loader(spec, weights, target.kernels, target.code)
        self._layer = self._loader.layer(layer, inputs)
        self._rope = target.kernels.constant(rope_table(spec, target.context))

    def _states(self, pool: Tensor) -> Tensor:
        return _states(pool, self._target.spec.layers + 1, self._target.spec)

    def _token_and_state(self, pool: Tensor, inputs: Inputs) -> tuple[Rows, Rows]:
        state = self._k.previous_states(self._states(pool), self._target.spec.hidden, inputs)
        return self._k.embed(self._target.embedding, inputs), state

    def _store(self, x: Rows, pool: Tensor, inputs: Inputs) -> tuple[Rows, Attention]:
        layer, kv = self._layer, pool[:, :, self._target.spec.layers]
        norms = layer.query_norm, layer.key_norm
        attention = Attention(kv, self._loader.spec.heads, self._rope, None, *norms, first_key=1)
        return self._k.rope_and_store(layer.qkv(self._k, x), attention, inputs), attention

    def _run(
        self, x: Rows, residual: Rows, pool: Tensor, inputs: Inputs, norm: Norm
    ) -> tuple[Rows, Rows]:
        """The layer's output, normed and not."""
        k, layer = self._k, self._layer
        x = k.attend(*self._store(x, pool, inputs), inputs)
        x, residual = k.add_rms_norm(layer.output(k, x), residual, layer.mlp_norm)
        normed, state = k.add_rms_norm(layer.mlp(k, x), residual, norm)
        k.store_states(state, self._states(pool), inputs)
        return normed, state


class _Eagle(_OneLayer):
    ids: Tensor | None = None

    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        prefix = "model." if "model.fc.weight" in weights.names else ""
        super().__init__(folder, weights, target, f"{prefix}layers.0", inputs=1)
        hidden, biased = target.spec.hidden, f"{prefix}fc.bias" in weights.names
        self._fuse = self._loader.linear((whole(f"{prefix}fc", hidden, 2 * hidden),), biased)
        self.taps = (target.spec.layers,)

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        """Keys and values need only the layer's input, so the rest is left to drafting."""
        self._k.store_states(states, self._states(pool), inputs)
        self._store(self._input(pool, inputs), pool, inputs)

    def forwards(self, most: int) -> list[Draft]:
        return [self._forward] * most

    def _input(self, pool: Tensor, inputs: Inputs) -> Rows:
        return self._fuse(self._k, self._k.join(*self._token_and_state(pool, inputs)))

    def _forward(self, pool: Tensor, inputs: Inputs) -> Rows:
        x = self._input(pool, inputs)
        _, state = self._run(x, x, pool, inputs, self._layer.mlp_norm)
        return self._k.linear(self._k.output_rows(state, inputs), self._target.head)


class _Eagle3(_OneLayer):
    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        super().__init__(folder, weights, target, "midlayer", inputs=2)
        config = checkpoint.read_json(folder / "config.json")
        spec = target.spec
        loader = self._loader
        after = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
        taps = [n + 1 for n in after] if after else [2, spec.layers // 2, spec.layers - 3]
        self.taps = tuple(sorted({tap for tap in taps if 0 <= tap < spec.layers}))
        if len(self.taps) != len(taps):
            raise StartupError(f"it needs the inputs of layers {taps}, of {spec.layers}")
        self._fuse = loader.linear((whole("fc", spec.hidden, len(taps) * spec.hidden),), False)
        self._norms = [
            loader.norm(f"midlayer.{name}") for name in ("input_layernorm", "hidden_norm")
        ]
        self._final_norm = loader.norm("norm")
        offsets = weights.stored("d2t")
        self.ids = None if offsets is None else torch.arange(len(offsets)) + offsets
        if self.ids is not None and not 0 <= self.ids.min() <= self.ids.max() < spec.vocabulary:
            raise StartupError("its d2t leads outside the vocabulary")
        self._head = loader.table("lm_head", None if offsets is None else len(offsets))

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        self._k.store_states(self._fuse(self._k, states), self._states(pool), inputs)
        self._store(self._input(pool, inputs)[0], pool, inputs)

    def forwards(self, most: int) -> list[Draft]:
        return [self._forward] * most

    def _input(self, pool: Tensor, inputs: Inputs) -> tuple[Rows, Rows]:
        both = self._token_and_state(pool, inputs)
        normed = (
            self._k.add_rms_norm(x, None, n)[0] for x, n in zip(both, self._norms, strict=True)
        )
        return self._k.join(*normed), both[1]

    def _forward(self, pool: Tensor, inputs: Inputs) -> Rows:
        normed, _ = self._run(*self._input(pool, inputs), pool, inputs, self._final_norm)
        return self._k.linear(self._k.output_rows(normed, inputs), self._head)
