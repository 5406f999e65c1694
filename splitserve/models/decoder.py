"""The one decoder behind every supported family, as one rank runs it."""

from dataclasses import replace
from typing import Protocol

import torch

from splitserve.common.activation import Activation
from splitserve.kernels.interface import Groups, Inputs, Rows
from splitserve.models.layers.layer import Layer
from splitserve.models.layers.step import Step
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.names import EMBEDDING, FINAL_NORM, LM_HEAD, SCORE_HEAD, layer_name
from splitserve.models.loading.projections import whole
from splitserve.models.page_layout import PageLayout, Pools
from splitserve.models.shard import Collectives
from splitserve.models.spec import PerLayerInputSpec
from splitserve.models.vision.decoder_inputs import ImageInputs


class Observer(Protocol):
    """Receives some of the decoder's hidden states in each forward pass, as a draft head does."""

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """List the layers whose inputs the observer wants.

        The index `num_layers` stands for the input of the LM head.
        """

    def observe(self, pools: Pools, tapped: list[Rows], inputs: Inputs, /) -> None:
        """Receive `tapped`: for every row, the input of each of `tapped_layers`."""


class Decoder:
    """One rank's weights of a decoder-only transformer, and the forward pass over them."""

    def __init__(
        self,
        loader: Loader,
        layout: PageLayout,
        collectives: Collectives | None = None,
        images: ImageInputs | None = None,
    ) -> None:
        """Load the weights. `collectives` may be None only if the shard is the whole model.

        Raise StartupError if the checkpoint has a tensor that the model has no place for.
        """
        spec = loader.spec
        shard = loader.shard
        self.spec = spec
        self.loader = loader
        self.layout = layout
        self.kernels = loader.kernels
        self._collectives = collectives
        self._images = images
        self._is_first_stage = shard.stage == 0
        self._is_last_stage = shard.stage == shard.pp_size - 1
        self._layers_read_embeddings = any(
            isinstance(body, PerLayerInputSpec) for body in spec.feed_forwards
        )
        self._layers = {
            index: Layer(loader, layer_name(index), spec.layers[index], index)
            for index in shard.layers(spec)
        }
        self.has_logits = _has_logits(loader)
        needs_lm_head = self._is_last_stage and self.has_logits
        is_tied = needs_lm_head and spec.tie_word_embeddings and not loader.weights.has_lm_head()
        if self._is_first_stage or is_tied or self._layers_read_embeddings:
            self.embedding = loader.table(EMBEDDING)
        if self._is_last_stage:
            self._final_norm = loader.norm(FINAL_NORM)
        if needs_lm_head:
            self.lm_head = self.embedding if is_tied else loader.table(LM_HEAD)
        if self._is_last_stage and spec.pooled_output == "score":  # Each rank has all of it.
            weight = loader.floats(whole(SCORE_HEAD, 1, spec.hidden_size))
            self._score_head = self.kernels.matrix(weight.to(torch.float32))
        loader.weights.leave(self._modules_of_other_stages())
        loader.weights.check_all_read(spec.tensor_names.unused)

    def forward(self, pools: Pools, inputs: Inputs, observer: Observer | None = None) -> Rows:
        """Write the batch's keys and values to the pool, and return the logits that it asks for.

        Only rank 0 gets the logits. The columns of a `ModelSpec.pooled_output` come after them.
        """
        kernels = self.kernels
        num_layers = self.spec.num_layers
        tapped_layers = observer.tapped_layers if observer else ()
        taps_final_states = num_layers in tapped_layers
        tapped_states = []
        # The hidden state is `x + residual`. A norm adds the two as it reads them.
        step, x, residual = self._begin(pools, inputs)

        for index, layer in self._layers.items():
            x, residual = layer.mix(step, x, residual)
            if index in tapped_layers:
                tapped_states.append(kernels.join(None, residual))
            if index == num_layers - 1 and not taps_final_states:
                # All keys and values are stored, so only the rows that need logits go on.
                x = kernels.output_rows(x, inputs)
                residual = kernels.output_rows(residual, inputs)
                step = self._on_output_rows(step)
            x, residual = layer.finish(step, x, residual)
            x = self._add_deepstack(step, x, index)

        if self._collectives and not self._is_last_stage:
            send = self._collectives.send
            kernels.exchange(send, x, 0, inputs, point_to_point=True)
            return kernels.exchange(send, residual, 0, inputs, point_to_point=True)
        x, _ = kernels.add_rms_norm(x, residual, self._final_norm)
        if taps_final_states:
            tapped_states.append(x)
            x = kernels.output_rows(x, inputs)
        if observer:
            observer.observe(pools, tapped_states, inputs)
        return self._outputs(step, x)

    def plain_step(self, pools: Pools, inputs: Inputs) -> Step:
        """Return a step with no adapters or images, in which a draft head can run too."""
        return Step(
            kernels=self.kernels,
            inputs=inputs,
            pools=pools,
            layout=self.layout,
            collectives=self._collectives if self.loader.shard.tp_size > 1 else None,
        )

    def _begin(self, pools: Pools, inputs: Inputs) -> tuple[Step, Rows, Rows | None]:
        """Return the step, and the two parts of the hidden state that enters this stage."""
        kernels = self.kernels
        collectives = self._collectives
        step = replace(self.plain_step(pools, inputs), images=self._images)
        if collectives and not self._is_first_stage:
            width = self.spec.hidden_size
            x = kernels.exchange(collectives.receive, None, width, inputs, point_to_point=True)
            residual = kernels.exchange(
                collectives.receive, None, width, inputs, point_to_point=True
            )
        else:
            x = self.embed(step)
            residual = None
        adapters = self._adapter_groups(inputs, outputs_only=False)
        embeddings = self.embed(step) if self._layers_read_embeddings else None
        return replace(step, adapters=adapters, embeddings=embeddings), x, residual

    def embed(self, step: Step) -> Rows:
        """Look up the embeddings of a step's tokens. An image's are the vision tower's."""
        # A rank embeds the tokens of its part of the vocabulary, and gives zeros for the rest.
        first_token = self.loader.shard.vocabulary(self.spec).start
        embedded = self.kernels.embed(self.embedding, step.inputs, first_token)
        embedded = step.all_reduce(embedded, self.spec.hidden_size)
        embedded = step.scale(embedded, self.spec.embedding_scale)
        if not step.images:
            return embedded
        return self.kernels.load_rows(step.images.embeddings, step.inputs, otherwise=embedded)

    def _add_deepstack(self, step: Step, x: Rows, index: int) -> Rows:
        """Add to a layer's output what the vision tower has made for that layer, if anything."""
        if not step.images or index >= len(step.images.deepstack):
            return x
        features = self.kernels.load_rows(step.images.deepstack[index], step.inputs)
        if step.outputs_only:
            features = self.kernels.output_rows(features, step.inputs)
        return self.kernels.scale_add(features, 1.0, x)

    def _on_output_rows(self, step: Step) -> Step:
        """Return the step as the rest of the last layer sees it, with only its output rows."""
        embeddings = step.embeddings
        if embeddings is not None:
            embeddings = self.kernels.output_rows(embeddings, step.inputs)
        adapters = self._adapter_groups(step.inputs, outputs_only=True)
        return replace(step, outputs_only=True, adapters=adapters, embeddings=embeddings)

    def _adapter_groups(self, inputs: Inputs, *, outputs_only: bool) -> Groups | None:
        """Group the rows by their LoRA adapter, if this worker serves adapters."""
        slots = self.loader.adapter_slots
        if not slots:
            return None
        return self.kernels.adapter_groups(slots.num_slots, inputs, outputs_only=outputs_only)

    def logits(self, step: Step, x: Rows) -> Rows:
        """Compute the logits, which ranks split by vocabulary, and gather them on rank 0."""
        spec = self.spec
        logits = step.scale(self.kernels.linear(x, self.lm_head), spec.logit_scale)
        if spec.logit_soft_cap:
            soft_cap = Activation("soft_cap", gated=False, limit=spec.logit_soft_cap)
            logits = self.kernels.activate(logits, soft_cap)
        if not step.collectives:
            return logits
        num_columns = spec.vocab_size if self.loader.shard.tp_rank == 0 else 0
        return self.kernels.exchange(step.collectives.gather, logits, num_columns, step.inputs)

    def _outputs(self, step: Step, x: Rows) -> Rows:
        """Return the logits for the final hidden states, or what is pooled instead, or both."""
        if self.spec.pooled_output == "score":
            return self.kernels.linear(x, self._score_head)
        if not self.has_logits:
            return x
        logits = self.logits(step, x)
        if self.spec.pooled_output and self.loader.shard.tp_rank == 0:
            return self.kernels.join(logits, x)
        return logits

    def _modules_of_other_stages(self) -> list[str]:
        indices = range(self.spec.num_layers)
        modules = [layer_name(index) for index in indices if index not in self._layers]
        if not self._is_first_stage:
            modules.append(EMBEDDING)
        if not self._is_last_stage:
            modules += [FINAL_NORM, LM_HEAD, SCORE_HEAD]
        return modules


def _has_logits(loader: Loader) -> bool:
    """Return whether the model has an LM head. An embedding model that kept its own generates."""
    spec = loader.spec
    if spec.pooled_output != "states":
        return spec.pooled_output is None
    is_tied = spec.tie_word_embeddings and not loader.weights.is_bare()
    return is_tied or loader.weights.has_module(LM_HEAD)
