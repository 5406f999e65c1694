"""Llama, and the models that are published as Llama, such as SmolLM2."""

from typing import Any

from splitserve.models.families.interface import Family, Traits


def _llama_traits(config: Any) -> Traits:
    return Traits(
        sliding_windows=(None,) * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


LLAMA = Family(architecture="LlamaForCausalLM", read_traits=_llama_traits)
