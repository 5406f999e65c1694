"""Qwen3, which normalizes each head's query and key, and Qwen3-MoE, which adds experts.

Qwen3-VL holds one of these. For text, its rope's three axes all have the token's position.
"""

from functools import partial
from typing import Any

from splitserve.models.families import _common as common
from splitserve.models.families._common import FULL_AND_SLIDING, Family
from splitserve.models.families._qwen_vision import read_qwen_vision
from splitserve.models.settings import not_implemented
from splitserve.models.spec import (
    AttentionSpec,
    ExpertSpec,
    ModelSpec,
    RouterSpec,
)


def _attention(config: Any, window: int | None) -> AttentionSpec:
    has_bias = config.attention_bias
    return common.attention(
        config, window=window, qkv_bias=has_bias, output_bias=has_bias, qk_norm="each_head"
    )


def _read_dense(config: Any, windows: list[int | None]) -> ModelSpec:
    layers = [common.layer(_attention(config, window), common.mlp(config)) for window in windows]
    return common.model(config, layers)


def _read_moe(config: Any, *, normalize: bool) -> ModelSpec:
    if config.decoder_sparse_step < 1:
        raise not_implemented("decoder_sparse_step", config.decoder_sparse_step)
    experts = ExpertSpec(
        num_experts=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        router=RouterSpec(top_k=config.num_experts_per_tok, normalize=normalize),
        activation=common.activation(config),
    )
    attention = _attention(config, config.sliding_window)
    layers = []
    for index in range(config.num_hidden_layers):
        is_dense = (
            not config.num_experts
            or index in (config.mlp_only_layers or ())
            or (index + 1) % config.decoder_sparse_step != 0
        )
        layers.append(common.layer(attention, common.mlp(config) if is_dense else experts))
    return common.model(config, layers)


_read_vision = partial(read_qwen_vision, default_sections=(24, 20, 20))

FAMILIES = {
    "qwen3": Family(
        "Qwen3ForCausalLM",
        lambda config: _read_dense(config, common.windows(config)),
        FULL_AND_SLIDING,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        lambda config: _read_moe(config, normalize=config.norm_topk_prob),
        FULL_AND_SLIDING,
    ),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", read_vision=_read_vision),
    "qwen3_vl_text": Family(
        None, lambda config: _read_dense(config, [None] * config.num_hidden_layers)
    ),
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", read_vision=_read_vision),
    "qwen3_vl_moe_text": Family(None, lambda config: _read_moe(config, normalize=True)),
}
