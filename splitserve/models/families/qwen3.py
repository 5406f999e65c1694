"""Qwen3, which normalizes each head's query and key, and Qwen3-MoE, which adds experts."""

from typing import Any

from splitserve.models.families.interface import ExpertSpec, Family, Traits
from splitserve.models.families.qwen2 import LAYER_TYPES, windows_by_layer_type


def _qwen3_traits(config: Any) -> Traits:
    return Traits(
        sliding_windows=windows_by_layer_type(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
    )


def _qwen3_moe_traits(config: Any) -> Traits:
    return Traits(
        sliding_windows=(config.sliding_window,) * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        experts=_experts(config) if config.num_experts else None,
    )


def _experts(config: Any) -> ExpertSpec:
    dense_layers = config.mlp_only_layers or ()
    moe_layers = tuple(
        layer
        for layer in range(config.num_hidden_layers)
        if layer not in dense_layers and (layer + 1) % config.decoder_sparse_step == 0
    )
    return ExpertSpec(
        num_experts=config.num_experts,
        num_experts_per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        norm_topk_prob=config.norm_topk_prob,
        moe_layers=moe_layers,
        module_name="mlp",
        projection_names=("gate_proj", "up_proj", "down_proj"),
    )


QWEN3 = Family(architecture="Qwen3ForCausalLM", read_traits=_qwen3_traits, layer_types=LAYER_TYPES)
QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM", read_traits=_qwen3_moe_traits, layer_types=LAYER_TYPES
)
