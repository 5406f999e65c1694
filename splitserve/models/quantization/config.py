"""A checkpoint's `quantization_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from splitserve.errors import StartupError


@dataclass(frozen=True)
class QuantConfig:
    """What a checkpoint's tensors do not say for themselves."""

    method: Literal["awq", "gptq", "fp8"]
    bits: int
    zero_offset: int = 0  # GPTQ's first format stores each zero less one.
    block: tuple[int, ...] = ()  # the rows and columns that share an FP8 scale


def read_quant_config(config: Mapping[str, Any] | None) -> QuantConfig | None:
    if not config:
        return None

    def require(name: str, value: Any, *allowed: object) -> Any:
        if value not in allowed:
            raise StartupError(
                f"the model's quantization_config has {name}={value!r}, which is not implemented"
            )
        return value

    methods = "awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors"
    method = require("quant_method", config.get("quant_method"), *methods)
    if method == "awq":
        require("version", str(config.get("version") or "gemm").lower(), "gemm")
        require("zero_point", config.get("zero_point", True), True)
        return QuantConfig("awq", require("bits", config.get("bits", 4), 4))
    if method == "gptq":
        layout = config.get("checkpoint_format") or config.get("format")
        require("checkpoint_format", layout, None, "gptq", "gptq_v2")
        require("is_marlin_format", config.get("is_marlin_format"), None, False)
        return QuantConfig(
            "gptq", require("bits", config.get("bits"), 4, 8), int(layout != "gptq_v2")
        )
    block = config.get("weight_block_size")
    if method == "compressed-tensors":
        require("format", config.get("format"), "float-quantized", "naive-quantized")
        require("transform_config", config.get("transform_config") or None, None)
        for group in (config.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            require("type", weights.get("type"), "float")
            require("actorder", weights.get("actorder"), None, "weight", "static")
            block = weights.get("block_structure") or block
    if block and not (isinstance(block, list) and all(type(n) is int and n > 0 for n in block)):
        require("weight_block_size", block)
    return QuantConfig("fp8", 8, block=tuple(block or ()))
