"""SigLIP's vision tower, which Idefics3 and Gemma 3 both have."""

from typing import Any

from splitserve.models.families import _common as common
from splitserve.models.settings import require
from splitserve.models.vision.spec import TOWER, NormSpec, PatchSpec, VisionLayerSpec, VisionSpec


def siglip(config: Any, *, merge_size: int, **options: Any) -> VisionSpec:
    """Return the tower of a `vision_config`. The options are the fields that depend on its user."""
    require("num_channels", config.num_channels, (3,))
    side = config.image_size // config.patch_size
    return VisionSpec(
        hidden_size=config.hidden_size,
        eps=config.layer_norm_eps,
        merge_size=merge_size,
        max_tile_tokens=(side // merge_size) ** 2,
        patches=PatchSpec(
            size=config.patch_size,
            module=f"{TOWER}.embeddings.patch_embedding",
            position_tensor=f"{TOWER}.embeddings.position_embedding.weight",
            num_positions=side,
        ),
        layers=f"{TOWER}.encoder.layers",
        num_layers=config.num_hidden_layers,
        layer=VisionLayerSpec(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            intermediate_size=config.intermediate_size,
            activation=common.ungated_activation(config),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            up=("mlp.fc1",),
            down="mlp.fc2",
            attention_norms=(NormSpec("layer_norm1"), None),
            mlp_norms=(NormSpec("layer_norm2"), None),
        ),
        final_norm=NormSpec(f"{TOWER}.post_layernorm"),
        unused=(rf"{TOWER}\.head\.",),
        **options,
    )
