"""Qwen3-Next, Qwen3.5 and Qwen3.6, most of whose layers are gated delta nets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from splitserve.common.recurrence import RecurrenceShape
from splitserve.errors import StartupError
from splitserve.models.families import _common as common
from splitserve.models.families._common import Family
from splitserve.models.families._qwen_vision import read_qwen_vision
from splitserve.models.settings import require
from splitserve.models.spec import (
    ExpertSpec,
    FeedForwardSpec,
    ModelSpec,
    MtpSpec,
    RecurrenceSpec,
    RouterSpec,
)


def _delta_net(config: Any) -> RecurrenceSpec:
    require("hidden_act", config.hidden_act, ("silu", "swish"))
    require("output_gate_type", getattr(config, "output_gate_type", None), (None, "silu", "swish"))
    num_heads, remainder = divmod(config.linear_num_value_heads, config.linear_num_key_heads)
    if remainder:
        raise StartupError("the model's linear_num_value_heads is no multiple of its key heads")
    shape = RecurrenceShape(
        num_heads=num_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
        is_delta=True,
    )
    return RecurrenceSpec(
        num_groups=config.linear_num_key_heads,
        shape=shape,
        module="linear_attn",
        projections=tuple((f"in_proj_{parts}", parts) for parts in ("qkv", "z", "b", "a")),
    )


def _experts(config: Any, *, normalize: bool) -> ExpertSpec:
    shared_size = config.shared_expert_intermediate_size
    return ExpertSpec(
        num_experts=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        router=RouterSpec(top_k=config.num_experts_per_tok, normalize=normalize),
        shared=common.mlp(config, intermediate_size=shared_size, module="mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


def _model(
    config: Any, delta_net: RecurrenceSpec, feed_forwards: Sequence[FeedForwardSpec]
) -> ModelSpec:
    require("attn_output_gate", getattr(config, "attn_output_gate", True), (True,))
    attention = common.attention(
        config,
        rope=common.rope(config, partial=True),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="each_head",
        output_gate=True,
    )
    layers = [
        common.layer(delta_net if layer_type == "linear_attention" else attention, feed_forward)
        for layer_type, feed_forward in zip(config.layer_types, feed_forwards, strict=True)
    ]
    mtp = MtpSpec(
        layers=(("mtp.layers.0", common.layer(attention, feed_forwards[-1])),),
        embedding_norm="mtp.pre_fc_norm_embedding",
        state_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )
    has_mtp = getattr(config, "mtp_num_hidden_layers", 1) == 1
    return common.model(config, layers, norm_offset=1.0, mtp=mtp if has_mtp else None)


def _read_dense(config: Any) -> ModelSpec:
    return _model(config, _delta_net(config), [common.mlp(config)] * config.num_hidden_layers)


def _read_moe(config: Any) -> ModelSpec:
    experts = _experts(config, normalize=True)
    return _model(config, _delta_net(config), [experts] * config.num_hidden_layers)


def _read_next(config: Any) -> ModelSpec:
    projections = ("in_proj_qkvz", "qkvz"), ("in_proj_ba", "ba")
    delta_net = replace(_delta_net(config), projections=projections, by_group=True)
    feed_forwards: list[FeedForwardSpec] = []
    for index in range(config.num_hidden_layers):
        is_sparse = config.num_experts and (index + 1) % config.decoder_sparse_step == 0
        if is_sparse and index not in config.mlp_only_layers:
            feed_forwards.append(_experts(config, normalize=config.norm_topk_prob))
        else:
            feed_forwards.append(common.mlp(config))
    return _model(config, delta_net, feed_forwards)


_HYBRID = ("full_attention", "linear_attention")
_read_vision = partial(read_qwen_vision, default_sections=(11, 11, 10))

FAMILIES = {
    "qwen3_next": Family("Qwen3NextForCausalLM", _read_next, _HYBRID),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", read_vision=_read_vision),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _read_dense, _HYBRID),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", read_vision=_read_vision),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _read_moe, _HYBRID),
}
