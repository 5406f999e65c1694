"""A vision tower as plain values, in the same terms for every family.

A tile is cut into patches, which go through layers that attend both ways. Each square of
`merge_size` patches by as many then becomes one of the decoder's tokens.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import xxhash

from splitserve.common.activation import Activation

TOWER = "vision_tower"  # our name for a tower's module, whatever the checkpoint calls it


class NormSpec(NamedTuple):
    """A LayerNorm or an RMSNorm."""

    module: str | None  # None for an RMSNorm without a weight
    is_layer_norm: bool = True
    offset: float = 0.0  # It is added to each stored weight.


class LinearSpec(NamedTuple):
    """A connector's linear layer."""

    module: str
    out_features: int
    bias: bool = False
    is_bare: bool = False  # whether `module` is itself the weight, stored as [in, out]


@dataclass(frozen=True, kw_only=True)
class PatchSpec:
    """How a patch's pixels and its place become a hidden state."""

    size: int
    module: str
    is_convolution: bool = True  # Otherwise it is a matrix over [y, x, RGB], without a bias.
    num_frames: int | None = None  # of a convolution for video, to which an image is repeated
    position_tensor: str
    num_positions: int  # along each axis
    # The tensor has a row for each place in a square, which is stretched to the tile if that is
    # "bilinear". Or it has a table for x and one for y, whose rows are added.
    positions: Literal["square", "bilinear", "by_axis"] = "square"


@dataclass(frozen=True, kw_only=True)
class VisionLayerSpec:
    """What all of a tower's layers have. The names are relative to a layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    activation: Activation
    qkv: tuple[str, ...]  # three modules, or one that holds them all
    output: str
    up: tuple[str, ...]  # the gate too, if the activation is gated
    down: str
    attention_norms: tuple[NormSpec, NormSpec | None]  # before and after
    mlp_norms: tuple[NormSpec, NormSpec | None]
    bias: bool = True
    is_clipped: bool = False  # whether a module's parent has limits for its inputs and outputs
    qk_norms: tuple[str, str] | None = None  # With these, values are normed too.
    scale: float | None = None  # of the scores
    rope_theta: float | None = None
    # Rope turns half of a head's pairs by y, and half by x. With this, x has the first half of
    # the dimensions to itself.
    rope_by_halves: bool = False


@dataclass(frozen=True, kw_only=True)
class ConnectorSpec:
    """What makes a token of its patches. Several linear layers have GELU between them."""

    linears: tuple[LinearSpec, ...]
    norm: NormSpec | None = None
    pools: bool = False  # whether the patches are averaged, and not put side by side
    scale: float = 1.0  # a factor for the average
    standardizes: bool = False  # whether the tower's `std_bias` and `std_scale` apply to that


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A vision tower, and what images change in the decoder."""

    hidden_size: int
    eps: float
    merge_size: int
    max_tile_tokens: int
    patches: PatchSpec
    layers: str  # the module that lists them
    num_layers: int
    layer: VisionLayerSpec
    final_norm: NormSpec | None
    connector: ConnectorSpec
    # DeepStack: after each of these layers, a connector makes what is added to the output of the
    # decoder's next layer, from its first on.
    deepstack: tuple[tuple[int, ConnectorSpec], ...] = ()
    unused: tuple[str, ...] = ()  # as in `TensorNames`

    processor: Literal["idefics3", "qwen", "gemma3", "gemma4"]
    image_token: int  # what a prompt has in the place of each of a tile's tokens
    surrounding_tokens: tuple[int, ...] = ()  # the ones that open and close an image
    lookup_token: int | None = None  # what the decoder looks up instead of `image_token`
    mrope_sections: tuple[int, ...] = ()  # how many of rope's pairs each axis has, interleaved
    two_way: Literal["all", "windows"] | None = None  # the layers in which a tile sees all itself

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def token_pixels(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.merge_size * self.patches.size

    @property
    def output_width(self) -> int:
        """The columns for each token: its embedding, and then those of DeepStack."""
        return self.connector.linears[-1].out_features * (1 + len(self.deepstack))

    @property
    def layer_parameters(self) -> int:
        """The size of one layer's matrices."""
        layer = self.layer
        attention = 2 * (layer.num_heads + layer.num_kv_heads) * layer.head_dim
        return self.hidden_size * (attention + (1 + len(layer.up)) * layer.intermediate_size)

    def layer_work(self, num_tokens: int) -> int:
        """Return the multiply-adds that a tile of so many tokens takes in all the layers."""
        num_patches = num_tokens * self.patches_per_token
        attention = 2 * num_patches * self.layer.num_heads * self.layer.head_dim
        return self.num_layers * num_patches * (self.layer_parameters + attention)

    def connector_width(self, connector: ConnectorSpec) -> int:
        """Return the width of a connector's input."""
        return self.hidden_size * (1 if connector.pools else self.patches_per_token)

    def connector_parameters(self, connector: ConnectorSpec) -> int:
        """Return the size of a connector's matrices."""
        widths = [self.connector_width(connector)]
        widths += [linear.out_features for linear in connector.linears]
        return sum(map(int.__mul__, widths, widths[1:]))

    def digest(self) -> str:
        """Return a hash of these values, on which a gateway and its workers must agree."""
        return xxhash.xxh3_64_hexdigest(repr(self).encode())
