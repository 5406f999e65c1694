"""Reads the `quantization_config` of a checkpoint that was published quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from splitserve.errors import StartupError

_QUANT_METHODS = ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors")


@dataclass(frozen=True)
class QuantConfig:
    """The settings of a quantized checkpoint that cannot be inferred from its tensors."""

    method: Literal["awq", "gptq", "fp8"]
    bits: int
    zero_point_offset: int = 0  # GPTQ's first format stores each zero point less one.
    weight_block_size: tuple[int, ...] = ()  # the rows and columns that share an FP8 scale


def read_quant_config(config: Mapping[str, Any] | None) -> QuantConfig | None:
    """Parse a `quantization_config`, if there is one.

    If it has a setting that is not implemented, raise a StartupError that names it.
    """
    if not config:
        return None
    method = config.get("quant_method")
    _require("quant_method", method, _QUANT_METHODS)
    if method == "awq":
        return _read_awq(config)
    if method == "gptq":
        return _read_gptq(config)
    if method == "compressed-tensors":
        return _read_compressed_tensors(config)
    return _fp8_config(config.get("weight_block_size"))


def _read_awq(config: Mapping[str, Any]) -> QuantConfig:
    bits = config.get("bits", 4)
    _require("version", str(config.get("version") or "gemm").lower(), ("gemm",))
    _require("zero_point", config.get("zero_point", True), (True,))
    _require("bits", bits, (4,))
    return QuantConfig(method="awq", bits=bits)


def _read_gptq(config: Mapping[str, Any]) -> QuantConfig:
    checkpoint_format = config.get("checkpoint_format") or config.get("format")
    _require("checkpoint_format", checkpoint_format, (None, "gptq", "gptq_v2"))
    _require("is_marlin_format", config.get("is_marlin_format"), (None, False))
    _require("bits", config.get("bits"), (4, 8))
    zero_point_offset = 0 if checkpoint_format == "gptq_v2" else 1
    return QuantConfig(method="gptq", bits=config["bits"], zero_point_offset=zero_point_offset)


def _read_compressed_tensors(config: Mapping[str, Any]) -> QuantConfig:
    """Read a compressed-tensors config. Only its FP8 schemes are implemented."""
    _require("format", config.get("format"), ("float-quantized", "naive-quantized"))
    _require("transform_config", config.get("transform_config") or None, (None,))
    block_size = config.get("weight_block_size")
    groups = config.get("config_groups") or {}
    for group in groups.values():
        weights = group.get("weights") or {}
        _require("type", weights.get("type"), ("float",))
        _require("actorder", weights.get("actorder"), (None, "weight", "static"))
        block_size = weights.get("block_structure") or block_size
    return _fp8_config(block_size)


def _fp8_config(block_size: Any) -> QuantConfig:
    if not block_size:
        return QuantConfig(method="fp8", bits=8)
    if not isinstance(block_size, list) or not all(map(_is_positive_int, block_size)):
        raise _not_implemented("weight_block_size", block_size)
    return QuantConfig(method="fp8", bits=8, weight_block_size=tuple(block_size))


def _is_positive_int(value: object) -> bool:
    return type(value) is int and value > 0


def _require(name: str, value: object, implemented: tuple[object, ...]) -> None:
    if value not in implemented:
        raise _not_implemented(name, value)


def _not_implemented(name: str, value: object) -> StartupError:
    return StartupError(
        f"the model's quantization_config has {name}={value!r}, which is not implemented"
    )
