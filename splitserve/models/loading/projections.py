"""A layer's matrices under transformers' names, and the rows and columns that a rank holds."""

from typing import NamedTuple, TypeAlias

from splitserve.models.shard import Shard, scale_range
from splitserve.models.spec import ModelSpec


class Projection(NamedTuple):
    """A checkpoint's weight matrix, and its block: the rows and columns that one rank holds."""

    module: str  # such as model.layers.0.self_attn.q_proj
    out_features: int  # the rows of the whole matrix
    in_features: int  # the columns of the whole matrix
    rows: range
    columns: range


FusedProjections: TypeAlias = tuple[Projection, ...]
"""Projections that share an input, such as Q, K and V, and are multiplied as one matrix."""


def whole(module: str, out_features: int, in_features: int) -> Projection:
    """Return a `Projection` that covers all rows and columns of its matrix."""
    return Projection(
        module=module,
        out_features=out_features,
        in_features=in_features,
        rows=range(out_features),
        columns=range(in_features),
    )


def of_attention(
    name: str, spec: ModelSpec, shard: Shard, num_inputs: int = 1
) -> tuple[FusedProjections, FusedProjections]:
    """Return a rank's parts of an attention module: the fused Q, K and V, and then the output.

    The input of Q, K and V is `num_inputs` hidden states, concatenated.
    """
    input_size = num_inputs * spec.hidden_size
    query_size = spec.num_heads * spec.head_dim
    kv_size = spec.num_kv_heads * spec.head_dim
    query_channels = scale_range(shard.heads(spec), spec.head_dim)
    kv_channels = scale_range(shard.kv_heads(spec), spec.head_dim)
    query = whole(f"{name}.q_proj", query_size, input_size)._replace(rows=query_channels)
    key = whole(f"{name}.k_proj", kv_size, input_size)._replace(rows=kv_channels)
    value = whole(f"{name}.v_proj", kv_size, input_size)._replace(rows=kv_channels)
    output = whole(f"{name}.o_proj", spec.hidden_size, query_size)._replace(columns=query_channels)
    return (query, key, value), (output,)


def of_mlp(
    name: str,
    *,
    hidden_size: int,
    intermediate_size: int,
    channels: range,
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> tuple[FusedProjections, FusedProjections]:
    """Return the parts of an MLP that compute the intermediate channels in `channels`.

    The fused gate and up projections come first, and then the down projection.
    """
    gate_name, up_name, down_name = projection_names
    gate = whole(f"{name}.{gate_name}", intermediate_size, hidden_size)._replace(rows=channels)
    up = whole(f"{name}.{up_name}", intermediate_size, hidden_size)._replace(rows=channels)
    down = whole(f"{name}.{down_name}", hidden_size, intermediate_size)._replace(columns=channels)
    return (gate, up), (down,)
