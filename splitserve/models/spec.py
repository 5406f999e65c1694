"""A checkpoint's config, reduced to what the decoder needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from splitserve.errors import StartupError, first_line
from splitserve.models.digest import spec_digest
from splitserve.models.families import FAMILIES
from splitserve.models.families.interface import ExpertSpec
from splitserve.models.quantization.config import QuantConfig, read_quant_config


@dataclass(frozen=True)
class Llama3Scaling:
    """The settings with which Llama 3.1 stretches its rotary embedding over a longer context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class ModelSpec:
    """The shape and the options of a model, in the same terms for every family.

    Every field, and every field of a nested class, must be listed in `models/digest.py`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    sliding_windows: tuple[int | None, ...]  # for each layer; None means full attention
    qkv_bias: bool
    output_bias: bool  # whether attention's output projection has a bias
    mlp_bias: bool
    qk_norm: bool  # whether each head's query and key go through an RMS norm
    tie_word_embeddings: bool
    quant_config: QuantConfig | None = None  # set if the checkpoint was published quantized
    experts: ExpertSpec | None = None

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def num_parameters(self) -> int:
        """Count the parameters in matrices. Norms, biases and routers are too small to matter."""
        num_tables = 1 if self.tie_word_embeddings else 2
        # One side of every matrix is the hidden size, so this adds up the other sides.
        num_vectors = num_tables * self.vocab_size
        for layer in range(self.num_layers):
            num_vectors += 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
            if self.experts and self.is_moe_layer(layer):
                num_vectors += 3 * self.experts.num_experts * self.experts.intermediate_size
            else:
                num_vectors += 3 * self.intermediate_size
        return num_vectors * self.hidden_size

    def is_moe_layer(self, layer: int) -> bool:
        """Return whether a layer has experts in place of a dense MLP."""
        return self.experts is not None and layer in self.experts.moe_layers

    def digest(self) -> str:
        """Return the hash of this spec that goes into the fingerprint."""
        return spec_digest(self)


def load_spec(folder: Path) -> ModelSpec:
    """Read the config.json in a folder.

    If it has a setting that is not implemented, raise a StartupError that names it.
    """
    config = _read_config(folder)
    _refuse_unimplemented(config)
    traits = FAMILIES[config.model_type].read_traits(config)
    rope = config.rope_parameters
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_position_embeddings=config.max_position_embeddings,
        rms_norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=_llama3_scaling(rope),
        sliding_windows=traits.sliding_windows,
        qkv_bias=traits.qkv_bias,
        output_bias=traits.output_bias,
        mlp_bias=traits.mlp_bias,
        qk_norm=traits.qk_norm,
        tie_word_embeddings=config.tie_word_embeddings,
        quant_config=read_quant_config(config.to_dict().get("quantization_config")),
        experts=traits.experts,
    )
    if spec.experts:
        _check_experts(spec.experts)
    return spec


def _read_config(folder: Path) -> Any:
    """Parse config.json with transformers, which fills in each family's defaults."""
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise errors of many kinds.
        detail = " ".join(str(error).split()) or first_line(error)
        raise StartupError(f"cannot use {folder / 'config.json'}: {detail}") from error


def _llama3_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    if rope["rope_type"] != "llama3":
        return None
    return Llama3Scaling(
        factor=rope["factor"],
        low_freq_factor=rope["low_freq_factor"],
        high_freq_factor=rope["high_freq_factor"],
        original_max_position_embeddings=rope["original_max_position_embeddings"],
    )


def _refuse_unimplemented(config: Any) -> None:
    for name, value, implemented in _restricted_settings(config):
        if value not in implemented:
            raise StartupError(f"the model's config has {name}={value!r}, which is not implemented")
    num_kv_heads = config.num_key_value_heads
    if num_kv_heads < 1 or config.num_attention_heads % num_kv_heads != 0:
        raise StartupError("the model's num_attention_heads is no multiple of num_key_value_heads")


def _restricted_settings(config: Any) -> Iterator[tuple[str, object, tuple[object, ...]]]:
    """Yield `(name, value, implemented values)` for each setting that we implement only in part."""
    # This comes first, since the config of another family may lack the attributes below.
    yield "model_type", config.model_type, tuple(FAMILIES)
    rope = config.rope_parameters
    settings = config.to_dict()
    yield "hidden_act", config.hidden_act, ("silu", "swish")
    yield "rope_type", rope.get("rope_type"), ("default", "llama3")
    yield "partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1)
    yield "rope_interleaved", settings.get("rope_interleaved"), (None, False)
    yield "dual_chunk_attention_config", settings.get("dual_chunk_attention_config"), (None,)
    yield "is_causal", settings.get("is_causal"), (None, True)
    for layer_type in settings.get("layer_types") or ():
        yield "layer_types", layer_type, FAMILIES[config.model_type].layer_types


def _check_experts(experts: ExpertSpec) -> None:
    num_experts = experts.num_experts
    if not 0 < experts.num_experts_per_token <= num_experts:
        raise StartupError(f"the model's num_experts_per_tok is not from 1 to {num_experts}")
