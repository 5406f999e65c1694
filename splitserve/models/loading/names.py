"""Our names for a checkpoint's tensors, and the tensors that no model of ours needs.

We use the names that transformers gives a text-only model, whatever the checkpoint wraps it in.
"""

import re
from collections.abc import Iterable

from splitserve.models.vision.spec import TOWER

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
LM_HEAD = "lm_head"
SCORE_HEAD = "score"

# An embedding model is often saved bare, without the class that would hold it as `model`.
BARE_RENAMES = tuple(
    (f"^{start}", f"model.{start}") for start in ("embed_tokens", "layers.", "norm.", "per_layer_")
)

# A multimodal checkpoint holds its text model in one of these ways, by the age of its layout.
_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model(\.model)*(?=\.)")
_WRAPPED_LM_HEAD = re.compile(r"^(model\.)?language_model\.lm_head\b")
_TOWER = re.compile(r"^(model\.)?(vision_tower(\.vision_model)?|vision_model|visual)(?=\.)")
_CONNECTOR = re.compile(r"^model\.(?=(connector|multi_modal_projector|embed_vision)\.)")
# The tensors of fused experts are not in modules of their own, so their kinds are suffixes.
_FUSED_EXPERTS = re.compile(r"(experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?$")
_FUSED_KINDS = {
    None: "weight",
    "blocks": "weight_packed",
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}

_OTHER_MODALITIES = re.compile(
    r"(model\.)?(vision_tower|visual|multi_modal_projector|embed_vision|vision_embedder"
    r"|vision_model|connector|mm_projector|audio_tower|embed_audio)\."
)
_UNUSED = re.compile(
    # Draft heads and a reward model's head.
    r"(model\.)?(mtp|medusa_head|v_head)\."
    # Tables that follow from the config.
    r"|.*rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$"
    # How to round activations, or an 8-bit cache. We keep more bits, or choose scales of our own.
    r"|.*\.(input|output|activation|prob|q|k|v|kv)_(global_)?(scale|scale_ub|zero_point)$"
    r"|.*\.[kv]_proj\.[kv]_bias$"
)


def layer_name(index: int) -> str:
    """Return the name of a layer's module."""
    return f"model.layers.{index}"


def our_name(stored_name: str, renames: Iterable[tuple[str, str]] = ()) -> str:
    """Return our name for a tensor or a module. `renames` are those of its family."""
    name = _TEXT_MODEL.sub("model", _WRAPPED_LM_HEAD.sub(LM_HEAD, stored_name))
    name = _CONNECTOR.sub("", _TOWER.sub(TOWER, name))
    for old, new in renames:
        name = f"^{name}".replace(old, new).removeprefix("^")
    return _FUSED_EXPERTS.sub(
        lambda match: f"{match[1]}.{_FUSED_KINDS.get(match[2], match[2])}", name
    )


def is_of_another_modality(name: str) -> bool:
    """Return whether a tensor or a module serves only images or sound."""
    return bool(_OTHER_MODALITIES.match(name))


def is_for_images(name: str) -> bool:
    """Return whether a tensor or a module belongs to a vision tower or to its connector."""
    return is_of_another_modality(name) and "audio" not in name


def is_unused(name: str) -> bool:
    """Return whether a tensor cannot change any family's answers to text."""
    return is_of_another_modality(name) or bool(_UNUSED.match(name))
