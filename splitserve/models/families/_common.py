"""What a family is, and the parts that most families build their specs from.

Each function reads the settings that Llama's config has, and takes any other field as an option.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from splitserve.common.activation import Activation
from splitserve.models.rope_spec import RopeSpec, YarnScaling, read_rope
from splitserve.models.settings import require
from splitserve.models.spec import (
    AttentionSpec,
    BlockSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    RecurrenceSpec,
    RouterSpec,
)
from splitserve.models.vision.spec import VisionSpec

FULL_AND_SLIDING = ("full_attention", "sliding_attention")
_ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
    "gelu_new": Activation("gelu_tanh"),
}


@dataclass(frozen=True)
class Family:
    """A model family: the checkpoints whose config.json has the same `model_type`.

    The config of a multimodal family holds that of a text model, whose own family then reads it.
    """

    # The class that config.json must name in `architectures`. It is None for a text model that is
    # published only within a multimodal one.
    architecture: str | None
    read_spec: Callable[[Any], ModelSpec] | None = None  # None for a multimodal family
    layer_types: tuple[str, ...] = ("full_attention",)  # Any other in the config is refused.
    alias: str | None = None  # the architecture as transformers saves it, if that differs
    config_type: str | None = None  # the `model_type` to parse it as, if transformers lacks it
    read_vision: Callable[[Any], VisionSpec] | None = None  # None if we serve only its text


def head_dim(config: Any) -> int:
    """Return the size of an attention head."""
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def rope(
    config: Any, parameters: Mapping[str, Any] | None = None, *, partial: bool = False
) -> RopeSpec:
    """Read the config's rope. Only with `partial` may it turn a part of each head."""
    parameters = parameters or config.rope_parameters
    if not partial and parameters.get("rope_type") != "proportional":
        require("partial_rotary_factor", parameters.get("partial_rotary_factor"), (None, 1))
    return read_rope(parameters, head_dim(config), config.max_position_embeddings)


def attention(config: Any, **options: Any) -> AttentionSpec:
    """Return attention with the config's heads, and by default its rope."""
    if "rope" not in options:
        options["rope"] = rope(config)
    return AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        **options,
    )


def windows(config: Any) -> list[int | None]:
    """Return each layer's sliding window, or None where `layer_types` gives it full attention."""
    return [
        config.sliding_window if layer_type == "sliding_attention" else None
        for layer_type in config.layer_types
    ]


def activation(config: Any, setting: str = "hidden_act") -> Activation:
    """Return the gated activation that a setting of the config names."""
    require(setting, getattr(config, setting), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]


def ungated_activation(config: Any) -> Activation:
    """Return the activation of a vision tower's MLP."""
    if config.hidden_act == "gelu":
        return Activation("gelu", gated=False)
    return replace(activation(config), gated=False)


def mlp(config: Any, **options: Any) -> MlpSpec:
    """Return a dense MLP, by default with the config's size."""
    if "intermediate_size" not in options:
        options["intermediate_size"] = config.intermediate_size
    return MlpSpec(activation=activation(config), **options)


def sigmoid_router(config: Any, module: str = "mlp.gate") -> RouterSpec:
    """Return DeepSeek-V3's router, which ranks sigmoids within the best clusters of experts."""
    require("scoring_func", getattr(config, "scoring_func", None), (None, "sigmoid"))
    return RouterSpec(
        top_k=config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        module=module,
        choice_bias=f"{module}.e_score_correction_bias",
        num_clusters=config.n_group,
        top_clusters=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def layer(mixer: MixerSpec, feed_forward: FeedForwardSpec, **options: Any) -> LayerSpec:
    """Return a layer with a norm before each of its two blocks."""
    return LayerSpec(
        mixer=BlockSpec(mixer, pre_norm="input_layernorm"),
        feed_forwards=(BlockSpec(feed_forward, pre_norm="post_attention_layernorm"),),
        **options,
    )


def model(config: Any, layers: Iterable[LayerSpec], **options: Any) -> ModelSpec:
    """Return a model of these layers."""
    layers = tuple(layers)
    options.setdefault("intermediate_size", getattr(config, "intermediate_size", 0))
    if "rms_norm_eps" not in options:
        options["rms_norm_eps"] = config.rms_norm_eps
    return ModelSpec(
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_position_embeddings=max(config.max_position_embeddings, _yarn_context(layers)),
        layers=layers,
        **options,
    )


def layers_after(config: Any, count: int) -> tuple[str, ...]:
    """Return patterns for the layers of a draft head, which are numbered after the model's."""
    first = config.num_hidden_layers
    return tuple(rf"model\.layers\.{index}\." for index in range(first, first + count))


def _yarn_context(layers: tuple[LayerSpec, ...]) -> int:
    """Return the context that YaRN extends a model to, or 0. Users add it to a config by hand."""
    mixers = [layer.mixer.body for layer in layers if layer.mixer]
    first_rope = next((each.rope for each in mixers if not isinstance(each, RecurrenceSpec)), None)
    scaling = first_rope.scaling if first_rope else None
    if not isinstance(scaling, YarnScaling):
        return 0
    return int(scaling.factor * scaling.original_max_position_embeddings)
