"""Qwen2 and Qwen2.5, which have biases on Q, K and V, and a sliding window in chosen layers."""

from typing import Any

from splitserve.models.families.interface import Family, Traits

LAYER_TYPES = ("full_attention", "sliding_attention")


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    """Return each layer's sliding window, or None where `layer_types` gives it full attention."""
    return tuple(
        config.sliding_window if layer_type == "sliding_attention" else None
        for layer_type in config.layer_types
    )


def _qwen2_traits(config: Any) -> Traits:
    return Traits(sliding_windows=windows_by_layer_type(config), qkv_bias=True)


QWEN2 = Family(architecture="Qwen2ForCausalLM", read_traits=_qwen2_traits, layer_types=LAYER_TYPES)
