"""Gemma 4's vision tower, which scales an image to a set number of tokens and keeps its shape."""

import math
from typing import Any

from splitserve.models.families import _common as common
from splitserve.models.vision.spec import (
    TOWER,
    ConnectorSpec,
    LinearSpec,
    NormSpec,
    PatchSpec,
    VisionLayerSpec,
    VisionSpec,
)

_MAX_TILE_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes


def read_gemma4_vision(config: Any) -> VisionSpec:
    """Return the tower of a multimodal config."""
    vision = config.vision_config
    text = config.text_config
    return VisionSpec(
        hidden_size=vision.hidden_size,
        eps=vision.rms_norm_eps,
        merge_size=vision.pooling_kernel_size,
        max_tile_tokens=_MAX_TILE_TOKENS,
        patches=PatchSpec(
            size=vision.patch_size,
            module=f"{TOWER}.patch_embedder.input_proj",
            is_convolution=False,
            position_tensor=f"{TOWER}.patch_embedder.position_embedding_table",
            num_positions=vision.position_embedding_size,
            positions="by_axis",
        ),
        layers=f"{TOWER}.encoder.layers",
        num_layers=vision.num_hidden_layers,
        layer=_layer(vision),
        final_norm=None,
        connector=ConnectorSpec(
            pools=True,
            scale=math.sqrt(vision.hidden_size),
            standardizes=vision.standardize,
            norm=_norm(None),
            linears=(LinearSpec("embed_vision.embedding_projection", text.hidden_size),),
        ),
        processor="gemma4",
        image_token=config.image_token_id,
        surrounding_tokens=(config.boi_token_id, config.eoi_token_id),
        lookup_token=text.pad_token_id,
        two_way="windows" if text.use_bidirectional_attention == "vision" else None,
    )


def _norm(module: str | None) -> NormSpec:
    return NormSpec(module, is_layer_norm=False)


def _layer(vision: Any) -> VisionLayerSpec:
    return VisionLayerSpec(
        num_heads=vision.num_attention_heads,
        num_kv_heads=vision.num_key_value_heads,
        head_dim=vision.head_dim,
        intermediate_size=vision.intermediate_size,
        activation=common.activation(vision, "hidden_activation"),
        qkv=tuple(f"self_attn.{name}_proj.linear" for name in "qkv"),
        output="self_attn.o_proj.linear",
        up=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
        down="mlp.down_proj.linear",
        attention_norms=(_norm("input_layernorm"), _norm("post_attention_layernorm")),
        mlp_norms=(_norm("pre_feedforward_layernorm"), _norm("post_feedforward_layernorm")),
        bias=False,
        is_clipped=vision.use_clipped_linears,
        qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
        scale=1.0,
        rope_theta=float(vision.rope_parameters["rope_theta"]),
        rope_by_halves=True,
    )
