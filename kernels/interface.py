"""The interface between a model and a back end.

A model's forward pass is written once, against `Kernels`. `Kernels.compile` turns it into a
`Program`: a back end may run the pass eagerly at each step, or record it once and replay it.
So a forward pass holds no tensor code of its own, and never looks inside `Rows` or `Inputs`.

There are three back ends. `reference/` defines every result in plain torch, and `cpu/` and
`gpu/` compute the same results fast. The values that cross the interface are in `batch.py`,
`operands.py` and `samples.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from splitserve.common.activation import Activation
from splitserve.kernels.batch import Batch, Limits
from splitserve.kernels.blocks import Block
from splitserve.kernels.operands import (
    Attention,
    GroupNorm,
    Indexer,
    LatentAttention,
    Norm,
    PoolShape,
    Recurrence,
    Routing,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.samples import Fence, LogitEdits, Samples, Sampling

Rows: TypeAlias = Any
"""Activations, one row for each token, in the back end's own form."""
Matrix: TypeAlias = Any
"""A weight matrix in the back end's own layout."""
Stack: TypeAlias = Any
"""Matrices of one shape and type, one for each group: a layer's experts, or slots for adapters."""
Groups: TypeAlias = Any
"""The groups (experts or adapter slots) that each row belongs to, and its weight in each.

One row in one of its groups is called a member.
"""
Selection: TypeAlias = Any
"""For each row, the positions of the keys that its sparse attention sees."""
Inputs: TypeAlias = Any
"""A `Batch` in the back end's own form."""
Forward: TypeAlias = Callable[[Inputs], Rows]
"""A forward pass, written as calls of `Kernels`."""
Exchange: TypeAlias = Callable[[torch.Tensor, torch.Tensor], None]
"""A function that talks to other ranks. It reads the first tensor and fills the second.

Either tensor may be non-contiguous, with a row stride that is larger than its width.
"""


class Program(Protocol):
    """A compiled forward pass."""

    def __call__(self, batch: Batch, previous: torch.Tensor | None = None) -> torch.Tensor:
        """Run the forward pass. `previous` has the tokens that the step before sampled.

        The result is valid until the next call.
        """


class Kernels(Protocol):
    """A back end. Its methods load weights, make up a forward pass, and sample from its logits."""

    @property
    def variant(self) -> str:
        """The kernel variant: the fingerprint's name for how this back end rounds.

        Equal variants lay pages out alike. They also give the same bits, except on a GPU without
        `--deterministic`.
        """

    @property
    def torch_device(self) -> torch.device:
        """The device that holds the weights, and that is the quickest at preparing them."""

    # Loading.

    def matrix(self, weight: torch.Tensor | Quantized) -> Matrix:
        """Convert an `[out, in]` weight to the back end's layout."""

    def stack(self, weights: Iterable[torch.Tensor | Quantized], count: int) -> Stack:
        """Convert `count` weight matrices to a stack, reading them one at a time.

        None of them may have permuted columns (`Quantized.order`).
        """

    def shared(self, name: Callable[[], str], load: Callable[[], Matrix]) -> Matrix:
        """Return the matrix or stack that `load` makes, or one that another worker has made.

        `name` must tell apart all that `load` could return. Either may be left uncalled.
        """

    def slots(self, shape: tuple[int, int], count: int, dtype: torch.dtype) -> Stack:
        """Return a stack of `count` matrices of zeros, for `replace` to overwrite."""

    def pin(self, values: torch.Tensor) -> torch.Tensor:
        """Return a copy in host memory that `replace` can read without waiting. Any thread may."""

    def replace(self, stack: Stack, index: int, blocks: Sequence[Block]) -> None:
        """Overwrite matrix `index` of a stack of `slots`, in place, with blocks and zeros.

        Only the steps that are started after this call see the new weights.
        """

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Convert a norm's weight, a bias or a rope table to the back end's type and device."""

    def indices(self, values: torch.Tensor) -> torch.Tensor:
        """Convert a list of columns to the back end's type and device."""

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> torch.Tensor:
        """Allocate the KV pool. No result may depend on a part of it that was never written."""

    def table(self, num_rows: int, width: int) -> torch.Tensor:
        """Allocate float32 zeros for `load_rows` and `store_rows`, which torch may use too."""

    def compile(self, forward: Forward, limits: Limits) -> Program:
        """Turn a forward pass into a program that runs any batch within the limits."""

    def compile_stages(self, forwards: Sequence[Forward], limits: Limits) -> list[Program]:
        """Compile passes that run one at a time and are not sampled from, as a vision tower's.

        They share their memory, so a result is valid only until any of them is called.
        """

    # The forward pass.

    def embed(self, table: Matrix, inputs: Inputs, first: int = 0) -> Rows:
        """Look up the batch's tokens in a table of floats or of int8.

        The table's first row is token `first`. A token that the table lacks gets zeros.
        """

    def load_rows(self, table: torch.Tensor, inputs: Inputs, otherwise: Rows | None = None) -> Rows:
        """Look up the batch's `table_rows` in a `table`, or in some columns of one.

        A row that has none gets its row of `otherwise`, or zeros.
        """

    def store_rows(self, x: Rows, table: torch.Tensor, inputs: Inputs) -> None:
        """Write each row to its place in a `table`. Every row must have one in `table_rows`."""

    def linear(self, x: Rows, weight: Matrix, bias: torch.Tensor | None = None) -> Rows:
        """Return `x @ weight.T + bias`. With float32 weights, the result is float32."""

    def scale_add(self, x: Rows, scale: float, addend: Rows | None = None) -> Rows:
        """Return `x * scale + addend`."""

    def add_rms_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """Return `norm(x + residual)` and `x + residual`. This may overwrite `residual`."""

    def group_norm(self, x: Rows, norm: GroupNorm) -> Rows:
        """Normalize each group of a row's columns."""

    def qk_mean_squares(self, qkv: Rows, query_width: int, key_width: int) -> Rows:
        """Return two float32 columns: the mean square of a row's queries, and of its keys."""

    def qk_norm(self, qkv: Rows, mean_squares: Rows, query_norm: Norm, key_norm: Norm) -> Rows:
        """Apply one RMSNorm across all of a row's queries, and one across its keys.

        The mean squares are given, because they cover the heads of other ranks too. This may
        overwrite `qkv`.
        """

    def rope_and_store(self, qkv: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Norm and rotate queries and keys, store the keys and values, and return the queries."""

    def attend(self, queries: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Compute attention over the keys and values in the pool. It is causal unless `two_way`."""

    def rotate(self, x: Rows, table: torch.Tensor, head_dim: int, inputs: Inputs) -> Rows:
        """Apply rope to the start of each head, as far as `table` goes. It may overwrite `x`."""

    def store_keys(self, x: Rows, keys: torch.Tensor, inputs: Inputs) -> None:
        """Store each row in the `keys` of a `LatentAttention` or an `Indexer`."""

    def select_keys(
        self, queries: Rows, head_weights: Rows, layer: Indexer, inputs: Inputs
    ) -> Selection:
        """Choose the keys that each row sees, among those up to its own."""

    def attend_latent(
        self, queries: Rows, layer: LatentAttention, selection: Selection | None, inputs: Inputs
    ) -> Rows:
        """Compute causal attention over the latents in the pool, or over the selected ones."""

    def recur(self, x: Rows, layer: Recurrence, inputs: Inputs) -> Rows:
        """Run a recurrence on rows that hold each group's inputs, and return the heads' outputs.

        A sequence goes on from the state page of the token before its rows. Each page of its rows
        that has a state page gets the state at its last row there.
        """

    def activate(self, x: Rows, activation: Activation) -> Rows:
        """Apply an activation function. A gated one halves the width."""

    def output_rows(self, x: Rows, inputs: Inputs) -> Rows:
        """Return only the rows whose logits are wanted."""

    def top_groups(self, logits: Rows, routing: Routing) -> Groups:
        """Route each row to its experts, given the router's logits. Each expert is a group."""

    def adapter_groups(self, slots: int, inputs: Inputs, *, outputs_only: bool) -> Groups:
        """Group the rows by the slot of their LoRA adapter, each with a weight of 1.

        With `outputs_only`, only the rows whose logits are wanted are grouped.
        """

    def spread(self, x: Rows, groups: Groups) -> Rows:
        """Repeat each row of `x` once for each group that it is in. The copies are the members.

        Only `grouped_linear`, `activate` and `combine` accept such rows.
        """

    def grouped_linear(
        self, members: Rows, stack: Stack, groups: Groups, bias: torch.Tensor | None = None
    ) -> Rows:
        """Multiply each member, which is a row from `spread`, by its group's matrix in `stack`.

        `bias` has a row for each group.
        """

    def combine(self, members: Rows, groups: Groups, onto: Rows | None = None) -> Rows:
        """Undo `spread`: return the weighted sum of each row's members, in the order of groups.

        The sums start from `onto` if it is given, and may overwrite it.
        """

    def exchange(
        self,
        function: Exchange,
        x: Rows | None,
        width: int,
        inputs: Inputs,
        *,
        point_to_point: bool = False,
    ) -> Rows:
        """Call `function(x, out)` at this point of every step, and return `out`.

        `out` has `width` columns, and as many rows as `x`. If their shapes are equal, they may be
        one tensor. If `x` is None, the function is given a tensor with a row for each token of the
        batch and no columns.

        `point_to_point` marks a pipeline's receives, which must be the first calls of the pass, and
        its sends, which must be the last.
        """

    def join(self, left: Rows | None, right: Rows) -> Rows:
        """Return a copy of `left` and `right`, with their columns side by side."""

    def take(self, x: Rows, columns: torch.Tensor) -> Rows:
        """Return some columns of `x`, which `indices` has converted, in their order."""

    def store_states(self, x: Rows, states: torch.Tensor, inputs: Inputs) -> None:
        """Store each row of `x` in `states`, as the hidden state of its token for a draft head.

        `states` is float16 `[page, kv_head, token, column]`. A row is cut into consecutive pieces,
        one for each KV head.
        """

    def previous_states(self, states: torch.Tensor, width: int, inputs: Inputs) -> Rows:
        """Return, for each row, the stored hidden state of the preceding token.

        A row at position 0 gets zeros.
        """

    # The end of a step.

    def sample(
        self, logits: torch.Tensor, sampling: Sampling, logit_edits: LogitEdits, /
    ) -> Samples:
        """Draw a token from each row of logits, and return the tokens with their logprobs.

        The token with the largest `probability / noise` is drawn. `reference/` defines the noise.
        """

    def fence(self, samples: Samples) -> Fence:
        """Return a fence that passes once the work started so far has finished.

        By then `samples` have been copied to the host.
        """
