"""Reduces a checkpoint's config.json to a `ModelSpec`, or says which setting stands in the way."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from splitserve.errors import StartupError, first_line
from splitserve.models.families import FAMILIES
from splitserve.models.loading.names import BARE_RENAMES
from splitserve.models.quantization.config import read_quant_config
from splitserve.models.settings import not_implemented, require
from splitserve.models.spec import (
    AttentionSpec,
    ExpertSpec,
    LatentAttentionSpec,
    ModelSpec,
    RecurrenceSpec,
)
from splitserve.models.vision.spec import VisionSpec
from splitserve.pretrained import checkpoint
from splitserve.pretrained.overrides import read_config
from splitserve.pretrained.pooling import pooled_output

_MODELOPT_FILE = "hf_quant_config.json"


def load_spec(folder: Path, overrides: str | None = None) -> ModelSpec:
    """Read the config.json in a folder, with the changes of --hf-overrides.

    If it has a setting that is not implemented, raise a StartupError that names it.
    """
    modelopt_path = folder / _MODELOPT_FILE
    modelopt = checkpoint.read_json(modelopt_path) if modelopt_path.is_file() else None
    settings = read_config(folder, overrides)
    spec = spec_of(settings, folder / "config.json", modelopt)
    output = pooled_output(folder, settings)
    if not output:
        return spec
    names = replace(spec.tensor_names, renames=BARE_RENAMES + spec.tensor_names.renames)
    return replace(spec, pooled_output=output, tensor_names=names)


def load_vision_spec(folder: Path, overrides: str | None = None) -> VisionSpec | None:
    """Return the spec of a model's vision tower, or None if it has none that we can run."""
    settings = read_config(folder, overrides)
    path = folder / "config.json"
    read_vision = FAMILIES[settings["model_type"]].read_vision
    if not read_vision or not settings.get("vision_config") or pooled_output(folder, settings):
        return None
    try:
        vision = read_vision(_parse(settings, path))
        _check_vision(vision)
    except (StartupError, ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise StartupError(
            f"cannot use the vision_config of {path}: {error}. --language-only leaves it out"
        ) from error
    return vision


def spec_of(
    settings: dict[str, Any], path: Path, modelopt: dict[str, Any] | None = None
) -> ModelSpec:
    """Return the spec for the settings of a config, which come from the file at `path`."""
    config = _parse(settings, path)
    text_config = config.get_text_config()
    family = FAMILIES.get(text_config.model_type)
    if not family or not family.read_spec:
        raise not_implemented("model_type", text_config.model_type, "text_config")
    try:
        _refuse_unimplemented(text_config.to_dict(), family.layer_types)
        spec = family.read_spec(text_config)
        _check(spec)
        quantization = getattr(config, "quantization_config", None)
        quantization = quantization or getattr(text_config, "quantization_config", None)
        quant_config = read_quant_config(quantization, modelopt)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise _unusable(path, error) from error  # transformers checks few of the values.
    # The outer config decides whether a multimodal model's embeddings are tied.
    is_tied = getattr(config, "tie_word_embeddings", False)
    return replace(spec, tie_word_embeddings=bool(is_tied), quant_config=quant_config)


def _parse(settings: dict[str, Any], path: Path) -> Any:
    """Return transformers' config for these settings, which fills in each family's defaults."""
    require("model_type", settings.get("model_type"), FAMILIES)
    if config_type := FAMILIES[settings["model_type"]].config_type:
        settings = settings | {"model_type": config_type}
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' validators raise errors of many kinds.
        raise _unusable(path, error) from error


def _unusable(path: Path, error: Exception) -> StartupError:
    detail = " ".join(str(error).split()) or first_line(error)
    if isinstance(error, KeyError):
        detail = f"it lacks {detail}"
    return StartupError(f"cannot use {path}: {detail}")


def _refuse_unimplemented(settings: dict[str, Any], layer_types: tuple[str, ...]) -> None:
    """Refuse the settings that any config may have, and that no family implements."""
    require("rope_interleaved", settings.get("rope_interleaved"), (None, False))
    require("dual_chunk_attention_config", settings.get("dual_chunk_attention_config"), (None,))
    require("is_causal", settings.get("is_causal"), (None, True))
    require("attn_logit_softcapping", settings.get("attn_logit_softcapping"), (None,))
    for layer_type in settings.get("layer_types") or ():
        require("layer_types", layer_type, layer_types)


def _check(spec: ModelSpec) -> None:
    """Refuse sizes that fit no model. The kernels themselves check none."""
    sizes = {
        "num_hidden_layers": spec.num_layers,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "max_position_embeddings": spec.max_position_embeddings,
    }
    for mixer in spec.mixers:
        if isinstance(mixer, LatentAttentionSpec):
            sizes |= _check_latent(mixer)
        elif isinstance(mixer, RecurrenceSpec):
            sizes |= _check_recurrence(mixer)
    if all(isinstance(mixer, RecurrenceSpec | None) for mixer in spec.mixers) and spec.layers:
        raise StartupError("a model with no attention layer is not implemented")
    for name, size in sizes.items():
        if size < 1:
            raise StartupError(f"the model's {name} is {size}")
    for attention in spec.attentions:
        _check_attention(attention)
    for body in spec.feed_forwards:
        if isinstance(body, ExpertSpec):
            _check_experts(body)


def _check_vision(vision: VisionSpec) -> None:
    layer = vision.layer
    if min(vision.num_layers, vision.merge_size, vision.max_tile_tokens, vision.patches.size) < 1:
        raise StartupError("one of its sizes is 0")
    if layer.head_dim % (4 if layer.rope_theta else 2) or layer.num_heads % layer.num_kv_heads:
        raise StartupError(f"it has {layer.num_heads} heads of size {layer.head_dim}")
    if not all(0 <= index < vision.num_layers for index, _ in vision.deepstack):
        raise StartupError("its deepstack_visual_indexes has a layer that it lacks")


def _check_attention(attention: AttentionSpec) -> None:
    num_kv_heads = attention.num_kv_heads
    if not 0 < num_kv_heads <= attention.num_heads or attention.num_heads % num_kv_heads != 0:
        raise StartupError("the model's num_attention_heads is no multiple of num_key_value_heads")
    if attention.head_dim < 2 or attention.head_dim % 2 != 0:
        raise StartupError(f"the model's head_dim is {attention.head_dim}, and must be even")
    if attention.window is not None and attention.window < 0:
        raise StartupError(f"the model's sliding_window is {attention.window}")


def _check_latent(attention: LatentAttentionSpec) -> dict[str, int]:
    """Check how the sizes of latent attention relate, and return those that must be positive."""
    sizes = {
        "num_attention_heads": attention.num_heads,
        "kv_lora_rank": attention.latent_dim,
        "qk_rope_head_dim": attention.rope.rotary_dim,
        "qk_nope_head_dim": attention.unrotated_dim,
        "v_head_dim": attention.value_dim,
    }
    if indexer := attention.indexer:
        if indexer.head_dim < attention.rope.rotary_dim:
            raise StartupError("the model's index_head_dim is less than its qk_rope_head_dim")
        sizes |= {"index_n_heads": indexer.num_heads, "index_topk": indexer.top_k}
    return sizes


def _check_recurrence(recurrence: RecurrenceSpec) -> dict[str, int]:
    """Check the size of a recurrence's keys, and return the sizes that must be positive."""
    shape = recurrence.shape
    if shape.key_dim % 2 != 0:
        raise StartupError(f"the model's recurrent keys have the odd size {shape.key_dim}")
    return {
        "number of recurrent heads": min(recurrence.num_groups, shape.num_heads),
        "size of a recurrent head": min(shape.key_dim, shape.value_dim),
        "size of the convolution": shape.conv_size,
    }


def _check_experts(experts: ExpertSpec) -> None:
    router = experts.router
    num_eligible = experts.num_experts
    if router.num_clusters != 1:
        cluster_size, remainder = divmod(experts.num_experts, max(1, router.num_clusters))
        if remainder or cluster_size < 2 or not 0 < router.top_clusters <= router.num_clusters:
            raise StartupError("the model's n_group and topk_group do not fit its experts")
        num_eligible = router.top_clusters * cluster_size
    if not 0 < router.top_k <= num_eligible or router.top_clusters < 1:
        raise StartupError(f"the model's num_experts_per_tok is not from 1 to {num_eligible}")
