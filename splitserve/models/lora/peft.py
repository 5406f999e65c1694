"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from splitserve.errors import StartupError, first_line
from splitserve.pretrained import checkpoint

# Options that matter only in training, or whose effect can be read from the tensors' names.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config",
    "exclude_modules", "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config",
    "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules",
}  # fmt: skip
_APPLIED = {"alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_rslora"}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # The other ways change the base model's weights too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class LoraWeights(NamedTuple):
    """To one module's matrix: `scale * expand @ shrink`."""

    shrink: Tensor
    expand: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    digest: str  # of all that decides its effect, and of nothing else
    changes: dict[str, LoraWeights]  # by module


def read_adapter(folder: Path) -> Adapter:
    config = checkpoint.read_json(folder / "adapter_config.json")
    for name, value in {"peft_type": None, **config}.items():
        unimplemented = value not in _ALLOWED[name] if name in _ALLOWED else bool(value)
        if unimplemented and name not in _WITHOUT_EFFECT | _APPLIED:
            raise StartupError(f"it has {name}={value!r:.100}, which is not implemented")
    try:
        # Read whole, so that the digest is of these very bytes whatever happens to the file.
        data = (folder / "adapter_model.safetensors").read_bytes()
        tensors = safetensors.torch.load(data)
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"cannot read adapter_model.safetensors: {first_line(error)}") from error
    try:
        changes = {
            module: _change(module, pair, config) for module, pair in _pairs(tensors).items()
        }
    except (TypeError, AttributeError, re.error) as error:
        raise StartupError(f"cannot use adapter_config.json: {first_line(error)}") from error
    digest = hashlib.sha256(data)
    digest.update(json.dumps(sorted((name, own.scale) for name, own in changes.items())).encode())
    return Adapter(digest.hexdigest()[:32], changes)


def _pairs(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (found := _TENSOR.fullmatch(name)):
            raise StartupError(f"it has a tensor named {name}, which is not implemented")
        if tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.isfinite().all():
            raise StartupError(f"{name} is not a matrix of finite numbers")
        pairs.setdefault(found[1], {})[found[2]] = tensor
    if not pairs:
        raise StartupError("it has no tensors")
    return pairs


def _change(module: str, pair: dict[str, Tensor], config: dict[str, Any]) -> LoraWeights:
    rank = _setting(module, config.get("rank_pattern"), config.get("r", 8))
    if len(pair) < 2 or not 0 < len(pair["A"]) == pair["B"].shape[1] == rank:
        raise StartupError(f"{module} needs a lora_A and a lora_B of rank {rank!r}")
    alpha = _setting(module, config.get("alpha_pattern"), config.get("lora_alpha", 8))
    return LoraWeights(
        pair["A"], pair["B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    )


def _setting(module: str, patterns: dict[str, Any] | None, default: Any) -> Any:
    """The first pattern that matches the end of the module's name decides."""
    own = (
        value for key, value in (patterns or {}).items() if re.search(rf"(^|\.)({key})$", module)
    )
    return next(own, default)
