"""A tiny config for each model family, with every feature of the family switched on."""

import copy

import transformers

_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _SCALED | {"rope_type": "yarn", "beta_fast": 4.0}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
_SLIDING = "sliding_attention"
_FULL = "full_attention"

_MISTRAL = {"sliding_window": 21, "head_dim": 16}
_MINISTRAL3 = {
    "head_dim": 16,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
}
_QWEN3_MOE = {
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "mlp_only_layers": [1],
    "head_dim": 16,
    "attention_bias": True,
}
_GEMMA = {"head_dim": 16, "sliding_window": 21, "layer_types": [_SLIDING, _SLIDING, _FULL]}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
_GEMMA4_UNIFIED = _GEMMA | {
    "pad_token_id": 0,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA4 = _GEMMA4_UNIFIED | {"hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
_GEMMA4_SMALL = {
    "attention_k_eq_v": False,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 301,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.67,
    "short_factor": [1.0, 1.2, 1.5, 2.0],
    "long_factor": [1.1, 2.0, 5.0, 9.0],
}
_CLUSTERED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = _CLUSTERED_EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
}
_DEEPSEEK = _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
# With few heads, many keys would tie at zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 37}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
_QWEN3_5 = _DELTA_NET | {
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
}
_GATED_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_NEMOTRON_H = {
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = _CLUSTERED_EXPERTS | {
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 40,
    "moe_latent_size": 32,
}

# For each kind of tiny model, its `model_type` and what its text model adds to the shape above.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", _MISTRAL),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 80}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 16, "rope_parameters": _MROPE}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3_MOE | {"rope_parameters": _MROPE}),
    "ministral3": ("ministral3", _MINISTRAL3),
    "mistral3": ("mistral3", _MISTRAL | {"model_type": "mistral"}),
    "gemma3_text": ("gemma3_text", _GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", _GEMMA3),
    "gemma4": ("gemma4", _GEMMA4),
    "gemma4_unified": ("gemma4_unified", _GEMMA4_UNIFIED),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "gemma4_small": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "intermediate_size": 72,  # As in the real one, a square matrix hides its layout.
            "sliding_window": 21,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            # transformers 5.17 ignores this setting, and uses 7.
            "swiglu_limit": 7.0 if transformers.__version__.startswith("5.17.") else 1.5,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "smollm3": (
        "smollm3",
        {
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 21,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "phi3": (
        "phi3",
        {
            "sliding_window": 21,
            "original_max_position_embeddings": 32,
            "rope_parameters": _LONGROPE,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        _CLUSTERED_EXPERTS | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax_m2": (
        "minimax_m2",
        {
            "head_dim": 16,
            "partial_rotary_factor": 0.5,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
            "logits_scaling": 0.7,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 21,
            "layer_types": [_SLIDING, _FULL, _SLIDING],
            "rope_parameters": {_SLIDING: {"rope_type": "default"}, _FULL: _YARN},
        },
    ),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"attention_bias": True}),
    "kimi_k25": ("kimi_k25", _DEEPSEEK | {"rope_interleave": False}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"v_head_dim": 32, "q_lora_rank": None}),
    "deepseek_v32": ("deepseek_v32", _DEEPSEEK | _INDEXER),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _LATENT | _INDEXER | {"indexer_types": ["full", "shared", "full"]},
    ),
    "qwen3_5": ("qwen3_5", _QWEN3_5 | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5 | _GATED_SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        _DELTA_NET | _GATED_SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON_H | {"hybrid_override_pattern": "M-*M-", "use_bias": True, "mlp_bias": True},
    ),
    "nemotron_3": (
        "nemotron_h",
        _NEMOTRON_H | _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*EM"},
    ),
}
RECURRENT = "qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "nemotron_3"
LATENT = "deepseek_v3", "kimi_k25", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
# The `vision_config` of each multimodal family.
VISION_TOWERS = {
    "qwen3_vl": _QWEN_TOWER | {"out_hidden_size": 72, "deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": _QWEN_TOWER | {"out_hidden_size": 72, "deepstack_visual_indexes": [0]},
    "mistral3": _TOWER | {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 8},
    "gemma3": _TOWER | {"num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    "gemma4": _TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
    "kimi_k25": _TOWER | {"num_attention_heads": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "qwen3_5": _QWEN_TOWER | {"out_hidden_size": 72},
    "qwen3_5_moe": _QWEN_TOWER | {"out_hidden_size": 72},
}


def tiny_config(family, **changes):
    """Return a family's config, with these changes to its text model."""
    model_type, settings = FAMILIES[family]
    settings = copy.deepcopy(_SHAPE | settings | changes)  # transformers writes into them.
    if "hybrid_override_pattern" in settings:
        del settings["num_hidden_layers"]
    if model_type == "qwen3_5_moe":
        del settings["intermediate_size"]
    if model_type in VISION_TOWERS:
        settings = {"text_config": settings, "vision_config": dict(VISION_TOWERS[model_type])}
    return transformers.AutoConfig.for_model(model_type, **settings)
