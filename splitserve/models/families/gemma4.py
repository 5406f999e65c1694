"""Gemma 4, whose full-attention layers have larger heads than its sliding ones.

The large ones may have experts beside the MLP. In the small ones, the last layers use the keys and
values of earlier ones, and each layer has an embedding of its own.
"""

from dataclasses import replace
from typing import Any

from splitserve.errors import StartupError
from splitserve.models.families import _common as common
from splitserve.models.families._common import FULL_AND_SLIDING, Family
from splitserve.models.families._gemma4_vision import read_gemma4_vision
from splitserve.models.families.gemma3 import gemma_attention, gemma_mlp, gemma_model
from splitserve.models.settings import not_implemented, require
from splitserve.models.spec import (
    BlockSpec,
    ExpertSpec,
    FeedForwardSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    ParallelSpec,
    PerLayerInputSpec,
    RouterSpec,
    TensorNames,
)


def _read_gemma4(config: Any) -> ModelSpec:
    # With "vision", only the tokens of one image attend both ways.
    require("use_bidirectional_attention", config.use_bidirectional_attention, (None, "vision"))
    num_layers = config.num_hidden_layers
    first_sharing = num_layers - config.num_kv_shared_layers
    layers = [
        _layer(config.per_layer_config[index], index, first_sharing) for index in range(num_layers)
    ]
    # Checkpoints keep the key and value weights of the layers that have no use for them.
    unused = tuple(
        rf"model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\."
        for index in range(first_sharing, num_layers)
    )
    return gemma_model(config, layers, tensor_names=TensorNames(unused=unused))


def _layer(config: Any, index: int, first_sharing: int) -> LayerSpec:
    layer_type = config.layer_types[index]
    shares_kv = index >= first_sharing
    attention = gemma_attention(
        config,
        index,
        scale=1.0,
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and layer_type == "full_attention",
        kv_source=_last_of_type(config, layer_type, first_sharing) if shares_kv else None,
    )
    is_wide = shares_kv and config.use_double_wide_mlp
    mlp = gemma_mlp(config, config.intermediate_size * (2 if is_wide else 1))
    has_experts = getattr(config, "enable_moe_block", False)  # The unified ones have neither.
    feed_forwards = [_beside_experts(config, mlp) if has_experts else mlp]
    if getattr(config, "hidden_size_per_layer_input", 0):
        feed_forwards.append(_per_layer_input(config))
    return LayerSpec(
        mixer=attention, feed_forwards=tuple(feed_forwards), output_scale="layer_scalar"
    )


def _last_of_type(config: Any, layer_type: str, end: int) -> int:
    indices = [index for index in range(end) if config.layer_types[index] == layer_type]
    if not indices:
        raise StartupError(f"the model's num_kv_shared_layers leaves {layer_type} without keys")
    return indices[-1]


def _beside_experts(config: Any, mlp: BlockSpec[MlpSpec]) -> BlockSpec[FeedForwardSpec]:
    router = RouterSpec(
        top_k=config.top_k_experts,
        normalize=True,
        module="router.proj",
        expert_scales="router.per_expert_scale",
        input_scale="router.scale",
        adaptable=True,
    )
    experts = ExpertSpec(
        num_experts=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        router=router,
        activation=mlp.body.activation,
        input_norm="pre_feedforward_layernorm_2",
        module="experts",
    )
    both = (
        replace(mlp, post_norm="post_feedforward_layernorm_1"),
        BlockSpec(experts, post_norm="post_feedforward_layernorm_2"),
    )
    return BlockSpec(ParallelSpec(both), post_norm=mlp.post_norm)


def _per_layer_input(config: Any) -> BlockSpec[FeedForwardSpec]:
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise not_implemented("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
    per_layer_input = PerLayerInputSpec(
        size=config.hidden_size_per_layer_input,
        vocab_size=config.vocab_size_per_layer_input,
        activation=common.activation(config, "hidden_activation"),
    )
    return BlockSpec(per_layer_input, post_norm="post_per_layer_input_norm")


FAMILIES = {
    "gemma4": Family("Gemma4ForConditionalGeneration", read_vision=read_gemma4_vision),
    "gemma4_text": Family("Gemma4ForCausalLM", _read_gemma4, FULL_AND_SLIDING),
    "gemma4_unified": Family("Gemma4UnifiedForConditionalGeneration"),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", _read_gemma4, FULL_AND_SLIDING),
}
