"""The vision tower of Qwen3-VL and Qwen3.5, which takes an image whole, at about its own size."""

import math
from typing import Any

from splitserve.models.families import _common as common
from splitserve.models.settings import require
from splitserve.models.vision.spec import (
    TOWER,
    ConnectorSpec,
    LinearSpec,
    NormSpec,
    PatchSpec,
    VisionLayerSpec,
    VisionSpec,
)

_MAX_TILE_TOKENS = 16384  # the most that the published processors allow
_NORM_EPS = 1e-6


def read_qwen_vision(config: Any, *, default_sections: tuple[int, ...]) -> VisionSpec:
    """Return the tower of a multimodal config, whose text model may leave M-RoPE's sections out."""
    vision = config.vision_config
    rope = config.text_config.rope_parameters
    require("in_channels", vision.in_channels, (3,))
    require("mrope_interleaved", rope.get("mrope_interleaved"), (None, True))
    return VisionSpec(
        hidden_size=vision.hidden_size,
        eps=_NORM_EPS,
        merge_size=vision.spatial_merge_size,
        max_tile_tokens=_MAX_TILE_TOKENS,
        patches=PatchSpec(
            size=vision.patch_size,
            module=f"{TOWER}.patch_embed.proj",
            num_frames=vision.temporal_patch_size,
            position_tensor=f"{TOWER}.pos_embed.weight",
            num_positions=math.isqrt(vision.num_position_embeddings),
            positions="bilinear",
        ),
        layers=f"{TOWER}.blocks",
        num_layers=vision.depth,
        layer=_layer(vision),
        final_norm=NormSpec(f"{TOWER}.merger.norm"),
        connector=ConnectorSpec(linears=_merger(vision, f"{TOWER}.merger")),
        deepstack=_deepstack(vision),
        processor="qwen",
        image_token=config.image_token_id,
        surrounding_tokens=(config.vision_start_token_id, config.vision_end_token_id),
        mrope_sections=tuple(rope.get("mrope_section") or default_sections),
    )


def _layer(vision: Any) -> VisionLayerSpec:
    rope = getattr(vision, "rope_parameters", None) or {}
    return VisionLayerSpec(
        num_heads=vision.num_heads,
        num_kv_heads=vision.num_heads,
        head_dim=vision.hidden_size // vision.num_heads,
        intermediate_size=vision.intermediate_size,
        activation=common.ungated_activation(vision),
        qkv=("attn.qkv",),
        output="attn.proj",
        up=("mlp.linear_fc1",),
        down="mlp.linear_fc2",
        attention_norms=(NormSpec("norm1"), None),
        mlp_norms=(NormSpec("norm2"), None),
        rope_theta=float(rope.get("rope_theta", 10000)),
    )


def _merger(vision: Any, module: str) -> tuple[LinearSpec, ...]:
    width = vision.hidden_size * vision.spatial_merge_size**2
    return (
        LinearSpec(f"{module}.linear_fc1", width, bias=True),
        LinearSpec(f"{module}.linear_fc2", vision.out_hidden_size, bias=True),
    )


def _deepstack(vision: Any) -> tuple[tuple[int, ConnectorSpec], ...]:
    taps = []
    for index, layer in enumerate(getattr(vision, "deepstack_visual_indexes", None) or ()):
        module = f"{TOWER}.deepstack_merger_list.{index}"
        connector = ConnectorSpec(linears=_merger(vision, module), norm=NormSpec(f"{module}.norm"))
        taps.append((layer, connector))
    return tuple(sorted(taps, key=lambda tap: tap[0]))
