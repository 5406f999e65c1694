"""Loads a rank's part of each layer, from tensors with transformers' names."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.errors import StartupError
from splitserve.kernels.interface import Kernels, Matrix, Norm, Routing, Stack
from splitserve.kernels.quantized import QuantFormat, Quantized
from splitserve.models.families.interface import ExpertSpec
from splitserve.models.layers import Experts, Layer, Linear, Mlp
from splitserve.models.loading import projections
from splitserve.models.loading.projections import FusedProjections, Projection
from splitserve.models.loading.weights import EMBEDDING, Weights, quantized_block
from splitserve.models.lora.slots import AdapterSlots
from splitserve.models.quantization.quantize import GROUP_SIZES, quantize
from splitserve.models.shard import Shard
from splitserve.models.spec import ModelSpec


@dataclass(frozen=True)
class Loader:
    """Reads a rank's part of each weight, quantizes it if asked, and hands it to the kernels."""

    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    quant_format: QuantFormat | None = None  # what matrices of floats are quantized to as they load
    shard: Shard = field(default_factory=Shard)
    adapter_slots: AdapterSlots | None = None  # set if the worker serves LoRA adapters

    def layer(self, name: str, *, num_inputs: int = 1, moe: bool = False) -> Layer:
        """Load a transformer layer.

        The input of its attention is `num_inputs` hidden states, concatenated. EAGLE-3 has two.
        """
        spec = self.spec
        attention = f"{name}.self_attn"
        qkv, output = projections.of_attention(attention, spec, self.shard, num_inputs=num_inputs)
        return Layer(
            qkv=self.linear(qkv, has_bias=spec.qkv_bias),
            query_norm=self.norm(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=self.linear(output, has_bias=spec.output_bias),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp=self._experts(name, spec.experts) if moe and spec.experts else self._mlp(name),
        )

    def linear(self, fused: FusedProjections, *, has_bias: bool) -> Linear:
        """Load projections that share an input, such as Q, K and V, as a single linear layer."""
        weight = self.kernels.matrix(self._fused_weight(fused))
        bias = None
        # Where ranks split the columns and add up their products, only the first adds the bias.
        if has_bias and fused[0].columns.start == 0:
            bias = self._fused_bias(fused)
        low_rank = self.adapter_slots.allocate(fused) if self.adapter_slots else None
        return Linear(weight=weight, bias=bias, low_rank=low_rank)

    def table(self, module: str, num_rows: int | None = None) -> Matrix:
        """Load this rank's part of the vocabulary of an embedding or an LM head.

        If `num_rows` is given, the matrix has that many rows and is loaded whole. Whichever
        quantization is asked for, it gets int8, since four bits would lose far more accuracy than
        the memory is worth.
        """
        spec = self.spec
        projection = projections.whole(module, num_rows or spec.vocab_size, spec.hidden_size)
        if not num_rows:
            projection = projection._replace(rows=self.shard.vocabulary(spec))
        weight = self.weights.matrix(projection)
        if module == EMBEDDING and isinstance(weight, Quantized):
            weight = weight.dequantize().to(self.weights.dtype)
        return self.kernels.matrix(self._quantize(weight, "int8" if self.quant_format else None))

    def matrix(self, weight: Tensor) -> Matrix:
        """Convert a matrix that the caller has built for the kernels, quantizing it if asked."""
        return self.kernels.matrix(self._quantize(weight, self.quant_format))

    def norm(self, module: str, size: int | None = None) -> Norm:
        """Load an RMS norm over `size` channels, which defaults to the hidden size."""
        weight = self.weights.read(f"{module}.weight", size or self.spec.hidden_size)
        return Norm(weight=self.kernels.constant(weight), eps=self.spec.rms_norm_eps)

    def _mlp(self, layer_name: str) -> Mlp:
        spec = self.spec
        gate_up, down = projections.of_mlp(
            f"{layer_name}.mlp",
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            channels=self.shard.mlp_channels(spec.intermediate_size),
        )
        return Mlp(
            gate_up=self.linear(gate_up, has_bias=spec.mlp_bias),
            down=self.linear(down, has_bias=spec.mlp_bias),
        )

    def _experts(self, layer_name: str, experts: ExpertSpec) -> Experts:
        name = f"{layer_name}.{experts.module_name}"
        local_experts = self.shard.experts(experts.num_experts)
        gate_ups = []
        downs = []
        for expert in local_experts:
            gate_up, down = projections.of_mlp(
                f"{name}.experts.{expert}",
                hidden_size=self.spec.hidden_size,
                intermediate_size=experts.intermediate_size,
                channels=self.shard.expert_channels(experts.intermediate_size),
                projection_names=experts.projection_names,
            )
            gate_ups.append(gate_up)
            downs.append(down)
        # We never quantize the router: it is small, and rounding would change the chosen experts.
        router = projections.whole(f"{name}.gate", experts.num_experts, self.spec.hidden_size)
        return Experts(
            router=self.kernels.matrix(self.weights.matrix(router)),
            routing=Routing(
                top_k=experts.num_experts_per_token,
                normalize=experts.norm_topk_prob,
                local_experts=local_experts,
            ),
            gate_up=self._stack(gate_ups),
            down=self._stack(downs),
        )

    def _stack(self, experts: list[FusedProjections]) -> Stack:
        return self.kernels.stack(self._expert_weights(experts), len(experts))

    def _expert_weights(self, experts: list[FusedProjections]) -> Iterator[Tensor | Quantized]:
        """Yield each expert's matrix in turn, and check that they are all quantized alike."""
        schemes = set()
        for fused in experts:
            weight = self._fused_weight(fused)
            module = fused[0].module
            if isinstance(weight, Quantized) and weight.order is not None:
                raise StartupError(f"{module}: experts with desc_act are not implemented")
            schemes.add(_quant_scheme(weight))
            if len(schemes) > 1:
                raise StartupError(f"{module} is not quantized like the experts before it")
            yield weight

    def _fused_bias(self, fused: FusedProjections) -> Tensor:
        blocks = []
        for projection in fused:
            bias = self.weights.read(f"{projection.module}.bias", projection.out_features)
            blocks.append(bias[projection.rows])
        return self.kernels.constant(torch.cat(blocks))

    def _fused_weight(self, fused: FusedProjections) -> Tensor | Quantized:
        """Read this rank's block of each projection, and stack their rows into one matrix."""
        blocks = [self._block(projection) for projection in fused]
        if len({_quant_scheme(block) for block in blocks}) > 1:
            raise StartupError(f"{fused[0].module} and its neighbours are not quantized alike")
        quantized = [block for block in blocks if isinstance(block, Quantized)]
        if not quantized:
            return torch.cat([block for block in blocks if isinstance(block, Tensor)])
        return replace(
            quantized[0],
            codes=torch.cat([block.codes for block in quantized]),
            zeros=torch.cat([block.zeros for block in quantized]),
            scales=torch.cat([block.scales for block in quantized]),
        )

    def _block(self, projection: Projection) -> Tensor | Quantized:
        """Read this rank's rows and columns of a matrix, and quantize them if asked.

        The columns are widened to whole quantization groups, quantized, and cut back. That way a
        weight gets the same value at any --tp-size.
        """
        if not self.quant_format:
            return self.weights.matrix(projection)
        columns = projection.columns
        group_size = GROUP_SIZES[self.quant_format]
        start = columns.start // group_size * group_size
        stop = min(ceil_div(columns.stop, group_size) * group_size, projection.in_features)
        whole_groups = self.weights.matrix(projection._replace(columns=range(start, stop)))
        weight = self._quantize(whole_groups, self.quant_format)
        assert isinstance(weight, Quantized)
        within_groups = projection._replace(
            rows=range(len(projection.rows)),
            columns=range(columns.start - start, columns.stop - start),
        )
        return quantized_block(weight, within_groups)

    def _quantize(
        self, weight: Tensor | Quantized, quant_format: QuantFormat | None
    ) -> Tensor | Quantized:
        """Quantize a matrix, unless no format is given or it is quantized already."""
        if quant_format and isinstance(weight, Tensor):
            return quantize(weight.to(self.kernels.torch_device), quant_format)
        return weight


def _quant_scheme(weight: Tensor | Quantized) -> Hashable:
    """Return a value that is equal for matrices that can be fused or stacked together."""
    if isinstance(weight, Tensor):
        return None
    column_order = None if weight.order is None else tuple(weight.order.tolist())
    return weight.format, weight.group_size, column_order
