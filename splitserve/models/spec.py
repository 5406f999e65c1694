"""A checkpoint's config, reduced to what the decoder needs."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from splitserve.errors import StartupError, first_line
from splitserve.models.quantization.config import QuantConfig, read_quant_config
from splitserve.pretrained.checkpoint import FAMILIES


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    top: int
    inner: int
    normalize: bool
    layers: tuple[int, ...]  # The others have a dense MLP.
    block: str  # its name in a layer
    modules: tuple[str, ...]  # the names of an expert's gate, up and down projections


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    windows: tuple[int | None, ...]  # each layer's sliding window
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    packing: QuantConfig | None = None
    experts: ExpertSpec | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def parameters(self) -> int:
        """In matrices, which is nearly all."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        sparse = self.experts.count * self.experts.inner if self.experts else 0
        inner = sum(sparse if self.is_sparse(n) else self.intermediate for n in range(self.layers))
        tables = self.vocabulary * (1 if self.tied_embeddings else 2)
        return self.hidden * (self.layers * attention + 3 * inner + tables)

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def digest(self) -> str:
        """Stored pages are filed under it, so a new field that is None or False changes nothing."""
        used = {name: value for name, value in asdict(self).items() if value}
        return hashlib.sha256(json.dumps(used, sort_keys=True).encode()).hexdigest()[:16]


def load_spec(folder: Path) -> ModelSpec:
    try:
        config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise errors of many kinds.
        detail = " ".join(str(error).split()) or first_line(error)
        raise StartupError(f"cannot use {folder / 'config.json'}: {detail}") from error
    _refuse_unimplemented(config)
    family, rope = config.model_type, config.rope_parameters
    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=_llama3_scaling(rope),
        windows=_windows(config),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=config.tie_word_embeddings,
        packing=read_quant_config(config.to_dict().get("quantization_config")),
        experts=_experts(config),
    )


def _experts(config: Any) -> ExpertSpec | None:
    layers = range(config.num_hidden_layers)
    if config.model_type == "mixtral":
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        experts = ExpertSpec(*sizes, True, tuple(layers), "block_sparse_moe", ("w1", "w3", "w2"))
    elif config.model_type == "qwen3_moe" and config.num_experts:
        dense, step = config.mlp_only_layers or (), config.decoder_sparse_step
        sparse = tuple(n for n in layers if n not in dense and (n + 1) % step == 0)
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        modules = "gate_proj", "up_proj", "down_proj"
        experts = ExpertSpec(*sizes, config.norm_topk_prob, sparse, "mlp", modules)
    else:
        return None
    if not 0 < experts.top <= experts.count:
        raise StartupError(f"the model's num_experts_per_tok is not from 1 to {experts.count}")
    return experts


def _llama3_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    if rope["rope_type"] != "llama3":
        return None
    return Llama3Scaling(**{name: rope[name] for name in Llama3Scaling.__dataclass_fields__})


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type != "llama"] * config.num_hidden_layers
    return tuple(config.sliding_window if slides else None for slides in sliding)


def _refuse_unimplemented(config: Any) -> None:
    if (family := config.model_type) not in FAMILIES:
        raise StartupError(
            f"the model's config has model_type={family!r}, which is not implemented"
        )
    rope, settings = config.rope_parameters, config.to_dict()
    implemented: list[tuple[str, object, tuple[object, ...]]] = [
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("rope_type", rope.get("rope_type"), ("default", "llama3")),
        ("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1)),
        ("rope_interleaved", settings.get("rope_interleaved"), (None, False)),
        ("dual_chunk_attention_config", settings.get("dual_chunk_attention_config"), (None,)),
        ("is_causal", settings.get("is_causal"), (None, True)),
    ]
    kinds = ("full_attention", "sliding_attention") if "qwen" in config.model_type else ()
    implemented += [("layer_types", kind, kinds) for kind in settings.get("layer_types") or ()]
    for name, value, allowed in implemented:
        if value not in allowed:
            raise StartupError(f"the model's config has {name}={value!r}, which is not implemented")
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("the model's num_attention_heads is no multiple of num_key_value_heads")
