"""The parameters that a forward pass hands to the kernels, apart from its matrices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from splitserve.common.recurrence import RecurrenceShape


class PoolShape(NamedTuple):
    """The size of the KV pool, which is `[page, item]`. A page is one run of bytes."""

    num_pages: int
    page_size: int  # in tokens
    items_per_token: int


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class GroupNorm:
    """The parameters of a norm that treats each `size` columns of a row by themselves."""

    weight: Tensor  # It has an entry for every column.
    eps: float
    size: int
    bias: Tensor | None = None  # With this it is a LayerNorm, and without it an RMSNorm.


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The KV cache and the parameters of one layer's attention."""

    # A view of the pool: [page, kv_head, K/V, token, dim]. A back end may order the last two axes
    # as it likes.
    kv: Tensor
    num_heads: int  # The number of query heads.
    # [position, 2 * pair]: the cosines, and then the sines. It has a row for the whole context.
    rope: Tensor
    # Rope turns dimension `i` with `i + rotary_dim / 2`, for as many pairs as its table has. By
    # default this is the size of a head.
    rotary_dim: int | None = None
    # [pair], from `indices`: which of a row's `rope_positions` turns each pair, under M-RoPE.
    rope_axes: Tensor | None = None
    two_way: bool = False  # Whether a query also sees the later keys, up to its row's `last_keys`.
    window: int | None = None  # A query sees this many positions, including its own.
    first_key: int = 0  # A key before this position is hidden from every query but its own.
    query_norm: Norm | None = None  # These three apply to each head, before rope.
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    query_scales: Tensor | None = None  # [position]: a factor for the queries there.
    scale: float | None = None  # The factor for the scores. By default it is `head_dim ** -0.5`.
    sinks: Tensor | None = None  # [head]: one more score in each softmax, which has no value.
    key_scale: float = 1.0  # The pool holds keys and values divided by these two.
    value_scale: float = 1.0
    shares_kv: bool = False  # Whether another layer stores `kv`, so that rows have only queries.
    in_state_pool: bool = False  # Whether the pages of `kv` are the batch's `state_pages`.

    @property
    def head_dim(self) -> int:
        """The size of one query, key or value."""
        return self.kv.shape[-1]

    @property
    def score_scale(self) -> float:
        """The factor for the product of a query and a key as the pool holds it."""
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        return float(scale * self.key_scale)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """The cache and the parameters of one layer's multi-head latent attention (MLA).

    The cache has one vector for each token: a rotated key that all heads share, and then a latent.
    A head's key is that shared part and then a product of the latent. Its value is another product.
    """

    # A view of the pool: [page, token, dim]. A back end may order the last two axes as it likes.
    keys: Tensor
    num_heads: int
    rope_dim: int  # the size of the shared part
    key_weights: Any  # a `Stack` with each head's [latent, rest of the key]
    value_weights: Any  # a `Stack` with each head's [value, latent]
    scale: float  # The factor for the scores.
    context_length: int
    first_key: int = 0  # as in `Attention`

    @property
    def latent_dim(self) -> int:
        return self.keys.shape[-1] - self.rope_dim


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """The cache and the parameters with which sparse attention chooses the keys that a row sees.

    A key's score is the weighted sum, over the indexer's heads, of `max(query @ key, 0)`. The
    `top_k` best are chosen, and the earlier position wins a tie.
    """

    keys: Tensor  # a view of the pool, like that of `LatentAttention`
    top_k: int
    context_length: int
    first_key: int = 0  # The keys before this position rank last.


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The states and the parameters of one recurrent layer. `common/recurrence.py` defines it."""

    # A view of the state pool: [page, group, item]. A back end may order each `S` as it likes.
    states: Tensor
    shape: RecurrenceShape
    page_size: int
    conv_weight: Tensor  # [group, tap, column]: the last tap is for the token itself.
    conv_bias: Tensor  # [group, column]
    rates: Tensor  # [head], and so are the next two. These are negative.
    step_biases: Tensor
    skips: Tensor


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a mixture of experts routes its rows.

    A row goes to the `top_k` experts that rank highest, and the lower index wins a tie. Without
    `choice_bias`, they are ranked by the router's logits and weighed by the softmax of those.
    """

    top_k: int
    normalize: bool  # Whether the chosen weights are scaled to add up to 1.
    # The experts whose matrices this rank has. They are the groups, counted from 0.
    local_experts: range
    # [expert]: with this, an expert's weight is the sigmoid of its logit, and it is ranked by that
    # weight plus its bias.
    choice_bias: Tensor | None = None
    # The experts are cut into clusters, and only those of the `top_clusters` best can be chosen. A
    # cluster is ranked by the sum of its best two. Configs call clusters groups.
    num_clusters: int = 1
    top_clusters: int = 1
    expert_scales: Tensor | None = None  # [expert]: a last factor for its weight.
