"""Gemma 3, which has a norm on each side of each block, and a rope for each type of layer."""

import math
from typing import Any

from splitserve.models.families import _common as common
from splitserve.models.families._common import FULL_AND_SLIDING, Family
from splitserve.models.families._siglip import siglip
from splitserve.models.settings import require
from splitserve.models.spec import (
    AttentionSpec,
    BlockSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
)
from splitserve.models.vision.spec import ConnectorSpec, LinearSpec, NormSpec, VisionSpec


def gemma_attention(config: Any, index: int, **options: Any) -> BlockSpec[AttentionSpec]:
    """Return the attention block of one layer."""
    attention = common.attention(
        config,
        rope=common.rope(config, config.rope_parameters[config.layer_types[index]]),
        window=common.windows(config)[index],
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="each_head",
        **options,
    )
    return BlockSpec(attention, "input_layernorm", "post_attention_layernorm")


def gemma_mlp(config: Any, intermediate_size: int) -> BlockSpec[MlpSpec]:
    """Return the block of a dense MLP."""
    activation = common.activation(config, "hidden_activation")
    mlp = MlpSpec(intermediate_size=intermediate_size, activation=activation)
    return BlockSpec(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm")


def gemma_model(config: Any, layers: list[LayerSpec], **options: Any) -> ModelSpec:
    """Return a model with Gemma's scaled embeddings and capped logits."""
    return common.model(
        config,
        layers,
        embedding_scale=math.sqrt(config.hidden_size),
        logit_soft_cap=config.final_logit_softcapping,
        fits_float16=False,
        **options,
    )


def _read_gemma3(config: Any) -> ModelSpec:
    require("use_bidirectional_attention", config.use_bidirectional_attention, (None, False))
    scale = 1 / math.sqrt(config.query_pre_attn_scalar)
    layers = [
        LayerSpec(
            mixer=gemma_attention(config, index, scale=scale),
            feed_forwards=(gemma_mlp(config, config.intermediate_size),),
        )
        for index in range(config.num_hidden_layers)
    ]
    return gemma_model(config, layers, norm_offset=1.0)


def _read_vision(config: Any) -> VisionSpec:
    vision = config.vision_config
    module = "multi_modal_projector"
    width = config.text_config.hidden_size
    return siglip(
        vision,
        merge_size=vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image),
        connector=ConnectorSpec(
            pools=True,
            norm=NormSpec(f"{module}.mm_soft_emb_norm", is_layer_norm=False, offset=1.0),
            linears=(LinearSpec(f"{module}.mm_input_projection_weight", width, is_bare=True),),
        ),
        processor="gemma3",
        image_token=config.image_token_index,
        surrounding_tokens=(config.boi_token_index, config.eoi_token_index),
        two_way="all",
    )


FAMILIES = {
    "gemma3": Family("Gemma3ForConditionalGeneration", read_vision=_read_vision),
    "gemma3_text": Family("Gemma3ForCausalLM", _read_gemma3, FULL_AND_SLIDING),
}
