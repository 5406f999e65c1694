"""What a family's file tells the rest of the server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ExpertSpec:
    """The mixture-of-experts (MoE) layers of a model, and the names of their tensors."""

    num_experts: int
    num_experts_per_token: int
    intermediate_size: int  # of one expert
    norm_topk_prob: bool  # whether the chosen experts' weights are scaled to add up to 1
    moe_layers: tuple[int, ...]  # The other layers have a dense MLP.
    module_name: str  # the module of a layer that holds the router and the experts
    projection_names: tuple[str, str, str]  # an expert's gate, up and down projections


@dataclass(frozen=True)
class Traits:
    """The fields of a `ModelSpec` that each family derives from its config in its own way."""

    sliding_windows: tuple[int | None, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: ExpertSpec | None = None


@dataclass(frozen=True)
class Family:
    """A model family: the checkpoints whose config.json has the same `model_type`."""

    architecture: str  # the class that config.json must name in `architectures`
    read_traits: Callable[[Any], Traits]  # takes the config as transformers has parsed it
    layer_types: tuple[str, ...] = ()  # Any other entry in the config's `layer_types` is refused.
