"""Draft heads, which draft tokens from the target model's hidden states: EAGLE, EAGLE-3, Medusa.

The target keeps one hidden state for each token in its KV pages, in extra layers after its own.
So the states are cached and transferred just as keys and values are.

To draft, a head reads the state of the token before the current one, and stores a state for the
current one, which its next step reads. The target overwrites that state when it verifies the token.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.errors import StartupError
from splitserve.kernels.interface import Attention, Inputs, Matrix, Norm, Rows
from splitserve.models.decoder import Decoder, Observer
from splitserve.models.layers import Linear
from splitserve.models.loading import projections
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import StoredWeights
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.pretrained import checkpoint

ALGORITHMS = ("EAGLE", "EAGLE3", "MEDUSA")
# Tensors that may go unread: copies of the target's, and those that follow from other tensors.
_REDUNDANT_TENSORS = re.compile(r"embed_tokens\.weight|lm_head\.weight|t2d|inv_freq")

DraftForward: TypeAlias = Callable[[Tensor, Inputs], Rows]
"""Takes the pool and each sequence's last token, and returns the logits of the next token."""


class DraftHead(Observer, Protocol):
    """A small model that drafts from the hidden states that it observes in the target."""

    token_ids: Tensor | None  # the token of each logit, if the head has a reduced vocabulary

    def forwards(self, max_tokens: int, /) -> list[DraftForward]:
        """Return the forward pass for each token of a draft, for at most `max_tokens` tokens."""


def num_extra_layers(algorithm: str | None, spec: ModelSpec, kv_dtype: torch.dtype) -> int:
    """Return how many layers a draft head adds to the KV pool, after those of the target model.

    EAGLE's own keys and values take one layer. The layers after that hold the hidden states, which
    are always float16.
    """
    if algorithm not in ALGORITHMS:
        return 0
    # For each token and KV head, a layer has `2 * head_dim` elements. A float16 takes two bytes.
    float16s_per_layer = spec.head_dim * kv_dtype.itemsize
    num_state_layers = ceil_div(_state_columns_per_kv_head(spec), float16s_per_layer)
    num_kv_layers = 0 if algorithm == "MEDUSA" else 1
    return num_kv_layers + num_state_layers


def load_head(algorithm: str, folder: Path, weights: StoredWeights, target: Decoder) -> DraftHead:
    """Load a draft head. Refuse one that does not fit the target, or that has unknown tensors."""
    head_classes: dict[str, Callable[..., DraftHead]] = {
        "EAGLE": _Eagle,
        "EAGLE3": _Eagle3,
        "MEDUSA": _Medusa,
    }
    try:
        head = head_classes[algorithm](folder, weights, target)
        for name in sorted(weights.unread):
            if not _REDUNDANT_TENSORS.search(name):
                raise StartupError(f"it has a tensor named {name}, which is not implemented")
    except StartupError as error:
        raise StartupError(f"{folder} is no {algorithm} head for this model: {error}") from error
    return head


def _state_columns_per_kv_head(spec: ModelSpec) -> int:
    """Return how many columns of a hidden state the pool stores under each KV head."""
    return ceil_div(spec.hidden_size, spec.num_kv_heads)


def _states_view(pool: Tensor, first_layer: int, spec: ModelSpec) -> Tensor:
    """Return the part of the pool that holds hidden states: its layers from `first_layer` on.

    The view is float16 `[page, kv_head, token, column]`.
    """
    num_pages, num_kv_heads, _, _, page_size, _ = pool.shape
    num_columns = _state_columns_per_kv_head(spec)
    float16s = pool[:, :, first_layer:].flatten(2).view(torch.float16)
    states = float16s[:, :, : page_size * num_columns]
    return states.view(num_pages, num_kv_heads, page_size, num_columns)


def _head_loader(spec: ModelSpec, weights: StoredWeights, target: Decoder) -> Loader:
    return Loader(
        spec=spec, weights=weights, kernels=target.kernels, quant_format=target.quant_format
    )


class _MedusaHead(NamedTuple):
    """The weights that predict one position of a Medusa draft."""

    blocks: list[Linear]  # Each block computes `x + silu(linear(x))`.
    lm_head: Matrix


class _Medusa:
    """Medusa, whose heads all read the same state. Each predicts one token further ahead."""

    token_ids: Tensor | None = None

    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        self._spec = target.spec
        self._kernels = target.kernels
        self.tapped_layers = (target.spec.num_layers,)
        loader = _head_loader(target.spec, weights, target)
        # Published configs understate the number of heads, so the tensors are counted.
        num_blocks = _count_tensors(weights, lambda block: f"0.{block}.linear.weight")
        num_heads = _count_tensors(weights, lambda head: f"{head}.{num_blocks}.weight")
        self._heads = []
        for head in range(max(1, num_heads)):  # If there is none, the loader names what is missing.
            blocks = [_silu_linear(loader, f"{head}.{block}.linear") for block in range(num_blocks)]
            self._heads.append(_MedusaHead(blocks, loader.table(f"{head}.{num_blocks}")))
        # The kernels add a residual only together with a norm. This norm's result is dropped.
        self._dummy_norm = Norm(
            target.kernels.constant(torch.ones(target.spec.hidden_size)), eps=1.0
        )

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        self._kernels.store_states(states, self._states(pool), inputs)

    def forwards(self, max_tokens: int) -> list[DraftForward]:
        num_tokens = min(max_tokens, len(self._heads))
        return [partial(self._forward, index) for index in range(num_tokens)]

    def _states(self, pool: Tensor) -> Tensor:
        return _states_view(pool, self._spec.num_layers, self._spec)

    def _forward(self, index: int, pool: Tensor, inputs: Inputs) -> Rows:
        kernels = self._kernels
        head = self._heads[index]
        x = kernels.previous_states(self._states(pool), self._spec.hidden_size, inputs)
        self.observe(pool, x, inputs)  # This hands the same state on to the next head.
        for block in head.blocks:
            _, x = kernels.add_rms_norm(kernels.silu_mul(block(kernels, x)), x, self._dummy_norm)
        return kernels.linear(kernels.output_rows(x, inputs), head.lm_head)


def _count_tensors(weights: StoredWeights, name_of: Callable[[int], str]) -> int:
    """Count the tensors named `name_of(0)`, `name_of(1)` and so on, up to the first missing one."""
    num_tensors = 0
    while name_of(num_tensors) in weights.names:
        num_tensors += 1
    return num_tensors


def _silu_linear(loader: Loader, module: str) -> Linear:
    """Load a linear layer so that `silu_mul` of its output is a plain SiLU.

    `silu_mul` multiplies by the second half of its input, so the layer is given a second half of
    outputs that are always 1.
    """
    hidden_size = loader.spec.hidden_size
    weight = loader.weights.read(f"{module}.weight", hidden_size, hidden_size)
    bias = loader.weights.read(f"{module}.bias", hidden_size)
    return Linear(
        weight=loader.matrix(torch.cat((weight, torch.zeros_like(weight)))),
        bias=loader.kernels.constant(torch.cat((bias, torch.ones_like(bias)))),
    )


class _EagleBase:
    """What EAGLE and EAGLE-3 share: one transformer layer.

    Its input is a token's embedding and the hidden state of the preceding token. A sequence's first
    token has no such state, so later tokens do not attend to it.
    """

    def __init__(
        self,
        folder: Path,
        weights: StoredWeights,
        target: Decoder,
        *,
        layer_name: str,
        num_inputs: int,
    ) -> None:
        self._target = target
        self._kernels = target.kernels
        spec = load_spec(folder)
        _check_same_sizes(spec, target.spec)
        spec = replace(spec, qkv_bias=f"{layer_name}.self_attn.q_proj.bias" in weights.names)
        self._loader = _head_loader(spec, weights, target)
        self._layer = self._loader.layer(layer_name, num_inputs=num_inputs)
        self._rope = target.kernels.constant(rope_table(spec, target.context))

    def _states(self, pool: Tensor) -> Tensor:
        spec = self._target.spec
        return _states_view(pool, spec.num_layers + 1, spec)

    def _embedding_and_state(self, pool: Tensor, inputs: Inputs) -> tuple[Rows, Rows]:
        """Return the embedding of each row's token, and the state of the token before it."""
        state = self._kernels.previous_states(
            self._states(pool), self._target.spec.hidden_size, inputs
        )
        return self._kernels.embed(self._target.embedding, inputs), state

    def _store_kv(self, x: Rows, pool: Tensor, inputs: Inputs) -> tuple[Rows, Attention]:
        """Write the layer's keys and values to the pool. Return the arguments for `attend`."""
        attention = Attention(
            kv=pool[:, :, self._target.spec.num_layers],
            num_heads=self._loader.spec.num_heads,
            rope=self._rope,
            query_norm=self._layer.query_norm,
            key_norm=self._layer.key_norm,
            first_key=1,
        )
        qkv = self._layer.qkv(self._kernels, x)
        return self._kernels.rope_and_store(qkv, attention, inputs), attention

    def _run_layer(
        self, x: Rows, pool: Tensor, inputs: Inputs, *, residual: Rows, final_norm: Norm
    ) -> tuple[Rows, Rows]:
        """Run the layer, and store the hidden state that it outputs.

        Return that state twice: after `final_norm`, and before it.
        """
        kernels = self._kernels
        layer = self._layer
        queries, attention = self._store_kv(x, pool, inputs)
        x = kernels.attend(queries, attention, inputs)
        x, residual = kernels.add_rms_norm(layer.output(kernels, x), residual, layer.mlp_norm)
        normalized, state = kernels.add_rms_norm(layer.mlp(kernels, x), residual, final_norm)
        kernels.store_states(state, self._states(pool), inputs)
        return normalized, state


def _check_same_sizes(head_spec: ModelSpec, target_spec: ModelSpec) -> None:
    sizes = [
        ("hidden_size", head_spec.hidden_size, target_spec.hidden_size),
        ("num_kv_heads", head_spec.num_kv_heads, target_spec.num_kv_heads),
        ("head_dim", head_spec.head_dim, target_spec.head_dim),
        ("vocab_size", head_spec.vocab_size, target_spec.vocab_size),
    ]
    for name, head_size, target_size in sizes:
        if head_size != target_size:
            raise StartupError(f"its {name} is {head_size}, and the model's {target_size}")


class _Eagle(_EagleBase):
    """EAGLE, which reads the target's final states and shares the target's LM head."""

    token_ids: Tensor | None = None

    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        prefix = "model." if "model.fc.weight" in weights.names else ""
        super().__init__(folder, weights, target, layer_name=f"{prefix}layers.0", num_inputs=1)
        fc = projections.whole(f"{prefix}fc", target.spec.hidden_size, 2 * target.spec.hidden_size)
        self._fc = self._loader.linear((fc,), has_bias=f"{prefix}fc.bias" in weights.names)
        self.tapped_layers = (target.spec.num_layers,)

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        """Store the target's hidden states, and the draft head's own keys and values.

        Those depend only on the input of the head's layer, so the rest of the layer is not run.
        """
        self._kernels.store_states(states, self._states(pool), inputs)
        self._store_kv(self._layer_input(pool, inputs), pool, inputs)

    def forwards(self, max_tokens: int) -> list[DraftForward]:
        return [self._forward] * max_tokens

    def _layer_input(self, pool: Tensor, inputs: Inputs) -> Rows:
        embedding, state = self._embedding_and_state(pool, inputs)
        return self._fc(self._kernels, self._kernels.join(embedding, state))

    def _forward(self, pool: Tensor, inputs: Inputs) -> Rows:
        x = self._layer_input(pool, inputs)
        # EAGLE has no final norm, so any norm will do, and its result is dropped.
        _, state = self._run_layer(x, pool, inputs, residual=x, final_norm=self._layer.mlp_norm)
        return self._kernels.linear(self._kernels.output_rows(state, inputs), self._target.lm_head)


class _Eagle3(_EagleBase):
    """EAGLE-3, which mixes the states of several target layers, and has an LM head of its own."""

    def __init__(self, folder: Path, weights: StoredWeights, target: Decoder) -> None:
        super().__init__(folder, weights, target, layer_name="midlayer", num_inputs=2)
        spec = target.spec
        loader = self._loader
        self.tapped_layers = _eagle3_tapped_layers(folder, spec.num_layers)
        fc = projections.whole("fc", spec.hidden_size, len(self.tapped_layers) * spec.hidden_size)
        self._fc = loader.linear((fc,), has_bias=False)
        self._embedding_norm = loader.norm("midlayer.input_layernorm")
        self._state_norm = loader.norm("midlayer.hidden_norm")
        self._final_norm = loader.norm("norm")
        self.token_ids = _eagle3_token_ids(weights, spec.vocab_size)
        self._lm_head = loader.table(
            "lm_head", None if self.token_ids is None else len(self.token_ids)
        )

    def observe(self, pool: Tensor, states: Rows, inputs: Inputs) -> None:
        """Store the target's states, merged into one by `fc`, and the head's keys and values."""
        self._kernels.store_states(self._fc(self._kernels, states), self._states(pool), inputs)
        x, _ = self._layer_input(pool, inputs)
        self._store_kv(x, pool, inputs)

    def forwards(self, max_tokens: int) -> list[DraftForward]:
        return [self._forward] * max_tokens

    def _layer_input(self, pool: Tensor, inputs: Inputs) -> tuple[Rows, Rows]:
        """Return the layer's input and its residual, which is the preceding token's state."""
        kernels = self._kernels
        embedding, state = self._embedding_and_state(pool, inputs)
        normalized_embedding, _ = kernels.add_rms_norm(embedding, None, self._embedding_norm)
        normalized_state, _ = kernels.add_rms_norm(state, None, self._state_norm)
        return kernels.join(normalized_embedding, normalized_state), state

    def _forward(self, pool: Tensor, inputs: Inputs) -> Rows:
        x, residual = self._layer_input(pool, inputs)
        x, _ = self._run_layer(x, pool, inputs, residual=residual, final_norm=self._final_norm)
        return self._kernels.linear(self._kernels.output_rows(x, inputs), self._lm_head)


def _eagle3_tapped_layers(folder: Path, num_layers: int) -> tuple[int, ...]:
    """Return the target layers whose inputs an EAGLE-3 head was trained on."""
    eagle_config = checkpoint.read_json(folder / "config.json").get("eagle_config") or {}
    output_layers = eagle_config.get("eagle_aux_hidden_state_layer_ids")
    if output_layers:  # The config names layers by their outputs, and we by their inputs.
        layers = [layer + 1 for layer in output_layers]
    else:
        layers = [2, num_layers // 2, num_layers - 3]
    existing_layers = {layer for layer in layers if 0 <= layer < num_layers}
    if len(existing_layers) != len(layers):
        raise StartupError(f"it needs the inputs of layers {layers}, of {num_layers}")
    return tuple(sorted(existing_layers))


def _eagle3_token_ids(weights: StoredWeights, vocab_size: int) -> Tensor | None:
    """Return the target's token id for each of the head's logits.

    Return None if the head has the whole vocabulary, and so needs no such map.
    """
    offsets = weights.stored("d2t")  # "draft to target": what to add to the index of a logit
    if offsets is None:
        return None
    token_ids = torch.arange(len(offsets)) + offsets
    if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise StartupError("its d2t leads outside the vocabulary")
    return token_ids
