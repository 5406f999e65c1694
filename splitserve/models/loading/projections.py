"""A layer's matrices under transformers' names, and the block of each that a rank holds."""

from typing import NamedTuple

from splitserve.models.shard import Shard, scaled
from splitserve.models.spec import ModelSpec


class Projection(NamedTuple):
    module: str
    width: int
    depth: int
    rows: range
    columns: range


# Projections of the same input are joined, and multiplied as one.
Joined = tuple[Projection, ...]


def whole(module: str, width: int, depth: int) -> Projection:
    return Projection(module, width, depth, range(width), range(depth))


def of_attention(
    name: str, spec: ModelSpec, shard: Shard, inputs: int = 1
) -> tuple[Joined, Joined]:
    """Into the heads and out of them. It takes this many hidden states, side by side."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    own, own_keys = (scaled(each(spec), spec.head_dim) for each in (shard.heads, shard.kv_heads))
    qkv = tuple(
        whole(f"{name}.{module}", width, inputs * spec.hidden)._replace(rows=rows)
        for module, width, rows in (
            ("q_proj", queries, own),
            ("k_proj", keys, own_keys),
            ("v_proj", keys, own_keys),
        )
    )
    return qkv, (whole(f"{name}.o_proj", spec.hidden, queries)._replace(columns=own),)


def of_mlp(
    name: str,
    hidden: int,
    inner: int,
    own: range,
    modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
) -> tuple[Joined, Joined]:
    *into, out = (f"{name}.{module}" for module in modules)
    gate_up = tuple(whole(module, inner, hidden)._replace(rows=own) for module in into)
    return gate_up, (whole(out, hidden, inner)._replace(columns=own),)
