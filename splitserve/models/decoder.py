"""The one decoder behind every supported family, as one rank runs it."""

from typing import Protocol

import torch

from splitserve.kernels.interface import Attention, Groups, Inputs, PoolShape, Rows
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import EMBEDDING
from splitserve.models.rope import rope_table
from splitserve.models.shard import Collectives, Shard
from splitserve.models.spec import ModelSpec


class Observer(Protocol):
    """Receives some of the decoder's hidden states in each forward pass, as a draft head does."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """List the layers whose inputs the observer wants.

        The index `num_layers` stands for the input of the LM head.
        """

    def observe(self, pool: torch.Tensor, states: Rows, inputs: Inputs) -> None:
        """Receive `states`: for every row, the inputs of `tapped_layers`, concatenated."""


def pool_shape(
    spec: ModelSpec, num_pages: int, page_size: int, shard: Shard | None = None
) -> PoolShape:
    """Return the shape of the KV pool for one rank's shard, or by default for the whole model."""
    shard = shard or Shard()
    return PoolShape(
        num_pages=num_pages,
        num_kv_heads=len(shard.kv_heads(spec)),
        num_layers=len(shard.layers(spec)),
        num_sides=2,  # keys and values
        page_size=page_size,
        head_dim=spec.head_dim,
    )


class Decoder:
    """One rank's weights of a decoder-only transformer, and the forward pass over them."""

    def __init__(
        self, loader: Loader, context: int, collectives: Collectives | None = None
    ) -> None:
        """Load the weights. `collectives` may be None only if the shard is the whole model."""
        spec = loader.spec
        shard = loader.shard
        self.spec = spec
        self.kernels = loader.kernels
        self.context = context
        self.quant_format = loader.quant_format
        self._shard = shard
        self._adapter_slots = loader.adapter_slots
        self._collectives = collectives
        self._layers = {}
        for index in shard.layers(spec):
            name = f"model.layers.{index}"
            input_norm = loader.norm(f"{name}.input_layernorm")
            self._layers[index] = (input_norm, loader.layer(name, moe=spec.is_moe_layer(index)))
        self._is_first_stage = shard.stage == 0
        self._is_last_stage = shard.stage == shard.pp_size - 1
        if self._is_first_stage or (self._is_last_stage and spec.tie_word_embeddings):
            self.embedding = loader.table(EMBEDDING)
        if self._is_last_stage:
            self._final_norm = loader.norm("model.norm")
            self.lm_head = self.embedding if spec.tie_word_embeddings else loader.table("lm_head")
        self._rope = self.kernels.constant(rope_table(spec, context))

    def forward(self, pool: torch.Tensor, inputs: Inputs, observer: Observer | None = None) -> Rows:
        """Write the batch's keys and values to the pool, and return the logits that it asks for.

        Only rank 0 gets the logits. On other ranks the result has no columns.
        """
        kernels = self.kernels
        spec = self.spec
        tapped_layers = observer.tapped_layers if observer else ()
        taps_final_states = spec.num_layers in tapped_layers
        tapped_states = None
        x, residual = self._stage_input(inputs)
        adapters = self._adapter_groups(inputs, outputs_only=False)

        for pool_layer, (index, (input_norm, layer)) in enumerate(self._layers.items()):
            attention = Attention(
                kv=pool[:, :, pool_layer],
                num_heads=spec.num_heads // self._shard.tp_size,
                rope=self._rope,
                window=spec.sliding_windows[index],
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
            )
            x, residual = kernels.add_rms_norm(x, residual, input_norm)
            if index in tapped_layers:
                tapped_states = kernels.join(tapped_states, residual)
            x = kernels.rope_and_store(layer.qkv(kernels, x, adapters), attention, inputs)
            x = kernels.attend(x, attention, inputs)
            if index == spec.num_layers - 1 and not taps_final_states:
                # All keys and values are stored, so only the rows that need logits go on.
                x = kernels.output_rows(x, inputs)
                residual = kernels.output_rows(residual, inputs)
                adapters = self._adapter_groups(inputs, outputs_only=True)
            x = self._all_reduce(layer.output(kernels, x, adapters), inputs)
            x, residual = kernels.add_rms_norm(x, residual, layer.mlp_norm)
            x = self._all_reduce(layer.mlp(kernels, x, adapters), inputs)

        if self._collectives and not self._is_last_stage:
            send = self._collectives.send
            kernels.exchange(send, x, 0, inputs, point_to_point=True)
            return kernels.exchange(send, residual, 0, inputs, point_to_point=True)
        x, _ = kernels.add_rms_norm(x, residual, self._final_norm)
        if taps_final_states:
            tapped_states = kernels.join(tapped_states, x)
            x = kernels.output_rows(x, inputs)
        if observer:
            observer.observe(pool, tapped_states, inputs)
        return self._gather_logits(kernels.linear(x, self.lm_head), inputs)

    def _stage_input(self, inputs: Inputs) -> tuple[Rows, Rows | None]:
        """Return the hidden states and the residual whose sum enters this stage's first layer."""
        kernels = self.kernels
        if self._collectives and not self._is_first_stage:
            receive = self._collectives.receive
            width = self.spec.hidden_size
            x = kernels.exchange(receive, None, width, inputs, point_to_point=True)
            residual = kernels.exchange(receive, None, width, inputs, point_to_point=True)
            return x, residual
        # A rank embeds the tokens of its part of the vocabulary, and gives zeros for the rest.
        first_token = self._shard.vocabulary(self.spec).start
        embedded = kernels.embed(self.embedding, inputs, first_token)
        return self._all_reduce(embedded, inputs), None

    def _adapter_groups(self, inputs: Inputs, *, outputs_only: bool) -> Groups | None:
        """Group the rows by their LoRA adapter, if this worker serves adapters."""
        if not self._adapter_slots:
            return None
        num_slots = self._adapter_slots.num_slots
        return self.kernels.adapter_groups(num_slots, inputs, outputs_only=outputs_only)

    def _all_reduce(self, x: Rows, inputs: Inputs) -> Rows:
        """Add up the partial results of the tensor-parallel ranks."""
        if not self._collectives or self._shard.tp_size == 1:
            return x
        return self.kernels.exchange(self._collectives.all_reduce, x, self.spec.hidden_size, inputs)

    def _gather_logits(self, logits: Rows, inputs: Inputs) -> Rows:
        """Gather the logits, which the tensor-parallel ranks split by vocabulary, on rank 0."""
        if not self._collectives or self._shard.tp_size == 1:
            return logits
        num_columns = self.spec.vocab_size if self._shard.tp_rank == 0 else 0
        return self.kernels.exchange(self._collectives.gather, logits, num_columns, inputs)
