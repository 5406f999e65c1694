"""Mistral, whose layers share one optional sliding window, and Mixtral, which adds experts."""

from dataclasses import replace
from typing import Any

from splitserve.models.families.interface import ExpertSpec, Family, Traits


def _mistral_traits(config: Any) -> Traits:
    return Traits(sliding_windows=(config.sliding_window,) * config.num_hidden_layers)


def _mixtral_traits(config: Any) -> Traits:
    experts = ExpertSpec(
        num_experts=config.num_local_experts,
        num_experts_per_token=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        norm_topk_prob=True,
        moe_layers=tuple(range(config.num_hidden_layers)),
        module_name="block_sparse_moe",
        projection_names=("w1", "w3", "w2"),
    )
    return replace(_mistral_traits(config), experts=experts)


MISTRAL = Family(architecture="MistralForCausalLM", read_traits=_mistral_traits)
MIXTRAL = Family(architecture="MixtralForCausalLM", read_traits=_mixtral_traits)
