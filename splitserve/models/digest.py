"""Hashes a `ModelSpec` for the fingerprint, with a fixed name for each of its fields.

Stored KV pages are filed under the digest, and only processes with equal digests work together.
So a released model must keep its digest, whatever we call the fields in Python.
"""

import hashlib
import json
from dataclasses import fields, is_dataclass
from typing import Any

_NUM_HEX_DIGITS = 16

# For each class, our name for a field, and the name under which it is hashed. When a field is
# renamed, change its key and never its value.
#
# A new field of ModelSpec changes no digest while it is None, False, zero or empty. The other
# classes are hashed whole, so a new field in one of them would change released digests.
_HASHED_NAMES = {
    "ModelSpec": {
        "vocab_size": "vocabulary",
        "hidden_size": "hidden",
        "intermediate_size": "intermediate",
        "num_heads": "heads",
        "num_kv_heads": "kv_heads",
        "head_dim": "head_dim",
        "max_position_embeddings": "context",
        "rms_norm_eps": "norm_eps",
        "rope_theta": "rope_theta",
        "rope_scaling": "rope_scaling",
        "sliding_windows": "windows",
        "qkv_bias": "qkv_bias",
        "output_bias": "output_bias",
        "mlp_bias": "mlp_bias",
        "qk_norm": "qk_norm",
        "tie_word_embeddings": "tied_embeddings",
        "quant_config": "packing",
        "experts": "experts",
    },
    "Llama3Scaling": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_max_position_embeddings",
    },
    "ExpertSpec": {
        "num_experts": "count",
        "num_experts_per_token": "top",
        "intermediate_size": "inner",
        "norm_topk_prob": "normalize",
        "moe_layers": "layers",
        "module_name": "block",
        "projection_names": "modules",
    },
    "QuantConfig": {
        "method": "method",
        "bits": "bits",
        "zero_point_offset": "zero_offset",
        "weight_block_size": "block",
    },
}


def spec_digest(spec: Any) -> str:
    """Return the digest of a `ModelSpec`. Raise LookupError if `_HASHED_NAMES` lacks a field."""
    values = {name: value for name, value in _by_hashed_name(spec).items() if value}
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_NUM_HEX_DIGITS]


def _by_hashed_name(record: Any) -> dict[str, object]:
    """Turn a dataclass, and those nested in it, into dictionaries with `_HASHED_NAMES` as keys."""
    class_name = type(record).__name__
    hashed_names = _HASHED_NAMES.get(class_name, {})
    values = {}
    for field in fields(record):
        if field.name not in hashed_names:
            raise LookupError(f"{class_name}.{field.name} has no hashed name in {__name__}")
        value = getattr(record, field.name)
        values[hashed_names[field.name]] = _by_hashed_name(value) if is_dataclass(value) else value
    return values
