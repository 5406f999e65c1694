"""The interface between a model and a back end, and the values that cross it.

A model's forward pass is written once, against `Kernels`. `Kernels.compile` turns it into a
`Program`: a back end may run the pass eagerly at each step, or record it once and replay it.
So a forward pass holds no tensor code of its own, and never looks inside `Rows` or `Inputs`.

There are three back ends. `reference.py` defines every result in plain torch, and `cpu/` and
`gpu/` compute the same results fast.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.kernels.blocks import Block
from splitserve.kernels.quantized import Quantized

MAX_STEPS_IN_FLIGHT = 2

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
Inputs: TypeAlias = Any
"""A `Batch` in the back end's own form."""


class Batch(NamedTuple):
    """The tokens of one step. Each token is a row, and a sequence's rows are consecutive."""

    tokens: NDArray[np.int32]  # [row]
    positions: NDArray[np.int32]  # [row]: they are consecutive within a sequence.
    sequences: NDArray[np.int32]  # [row]: the sequence that the row belongs to.
    row_starts: NDArray[np.int32]  # [sequence + 1]: the sequence's first row.
    page_starts: NDArray[np.int32]  # [sequence + 1]: where its pages begin in `pages`.
    pages: NDArray[np.int32]  # Every sequence's pages, from position 0 to its last row.
    output_rows: NDArray[np.int32]  # The rows whose logits are wanted.
    # A batch can be built before the step before it has sampled. These are the rows whose tokens
    # are still to come from that step, and for each the index of the sample that it takes.
    carried_rows: NDArray[np.int32]
    carried_from: NDArray[np.int32]
    adapters: NDArray[np.int32]  # [row]: the slot of its LoRA adapter, or -1.

    def with_carried(self, previous: torch.Tensor | None) -> "Batch":
        """Return the batch with the tokens filled in that were not yet sampled when it was built.

        Those are the tokens of `carried_rows`. `previous` has the tokens that the step before
        sampled, and must be on the host.
        """
        if previous is None or len(self.carried_rows) == 0:
            return self
        tokens = self.tokens.copy()
        tokens[self.carried_rows] = previous.numpy()[self.carried_from]
        return self._replace(tokens=tokens)


class SamplingRow(NamedTuple):
    """How to draw one token from one row of logits."""

    temperature: float  # 0 takes the first of the largest logits.
    top_k: int  # 0 keeps every token.
    top_p: float
    min_p: float
    noise_key: int  # Together with a token's id, it decides that token's noise.
    first_id: int  # Only the ids in `range(first_id, end_id)` can be drawn.
    end_id: int
    top_logprobs: int  # It is not 0 if the row's likeliest tokens are wanted.


class Sampling(NamedTuple):
    """How to draw a token from each row of logits: an array for each field of `SamplingRow`."""

    temperature: NDArray[np.float32]
    top_k: NDArray[np.int32]
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    noise_keys: NDArray[np.int64]
    first_ids: NDArray[np.int32]
    end_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.int32]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]]) -> "Sampling":
        """Gather rows into arrays. Each row has the fields of a `SamplingRow`, in that order."""
        columns = zip(*rows, strict=True)
        temperature, top_k, top_p, min_p, noise_keys, first_ids, end_ids, top_logprobs = columns
        return cls(
            temperature=np.array(temperature, np.float32),
            top_k=np.array(top_k, np.int32),
            top_p=np.array(top_p, np.float32),
            min_p=np.array(min_p, np.float32),
            noise_keys=np.array(noise_keys, np.int64),
            first_ids=np.array(first_ids, np.int32),
            end_ids=np.array(end_ids, np.int32),
            top_logprobs=np.array(top_logprobs, np.int32),
        )


# The name of each field's dtype, in the order of the fields.
SAMPLING_TYPES = tuple(
    array.dtype.name for array in Sampling.from_rows([[0] * len(Sampling._fields)])
)


class LogitEdits(NamedTuple):
    """Changes to the logits, which affect the token that is drawn but not the logprobs.

    An edit has a scale and an offset. It divides a positive logit by the scale, or multiplies a
    negative logit by it, and then adds the offset. A logit has at most one edit. A mask removes the
    tokens whose bits are clear. Edits and masks are both sorted by row.
    """

    edit_rows: NDArray[np.int32]  # [edit]
    edit_tokens: NDArray[np.int32]  # [edit]
    edit_scales: NDArray[np.float32]  # [edit]
    edit_offsets: NDArray[np.float32]  # [edit]
    mask_rows: NDArray[np.int32]  # [mask]
    masks: NDArray[np.int32]  # [mask, word]: token t has bit `t % 32` of word `t // 32`.


NO_LOGIT_EDITS = LogitEdits(
    edit_rows=np.empty(0, np.int32),
    edit_tokens=np.empty(0, np.int32),
    edit_scales=np.empty(0, np.float32),
    edit_offsets=np.empty(0, np.float32),
    mask_rows=np.empty(0, np.int32),
    masks=np.empty((0, 0), np.int32),
)


class Samples(NamedTuple):
    """The token that was drawn from each row of logits, and its logprob."""

    tokens: torch.Tensor
    logprobs: torch.Tensor  # Under the model's own distribution. NaN if the logits are broken.
    # These two have a row for each row that wanted its likeliest tokens, with the likeliest first.
    top_tokens: torch.Tensor = torch.empty(0, dtype=torch.int32)
    top_logprobs: torch.Tensor = torch.empty(0)


NO_SAMPLES = Samples(tokens=torch.empty(0, dtype=torch.int32), logprobs=torch.empty(0))


class Fence(Protocol):
    """The end of a step. Once it has passed, the step's pages may be read by anyone."""

    def passed(self) -> bool:
        """Return whether the step has ended, without waiting."""

    def wait(self) -> Samples:
        """Wait for the step to end, and return its samples on the host."""


@dataclass(frozen=True)
class Finished:
    """A fence that has already passed, for a back end that does its work before it returns."""

    samples: Samples

    def passed(self) -> bool:
        return True

    def wait(self) -> Samples:
        return self.samples


class PoolShape(NamedTuple):
    """The shape of the KV pool: `[page, kv_head, layer, K/V, token, dim]`.

    The page comes first, so that a page is one run of bytes. A back end may order the last two axes
    as it likes.
    """

    num_pages: int
    num_kv_heads: int
    num_layers: int
    num_sides: int  # Always 2: the keys and the values.
    page_size: int
    head_dim: int


@dataclass(frozen=True)
class Limits:
    """The largest batch that a program will be given."""

    max_rows: int
    max_sequences: int
    context_length: int  # Every position is below this.
    max_scored_rows: int = 0  # How many more rows may ask for logits, beyond one per sequence.

    @property
    def max_output_rows(self) -> int:
        """The largest number of rows whose logits a batch may ask for."""
        return self.max_sequences + self.max_scored_rows

    def check(self, batch: Batch) -> None:
        """Raise `ValueError` if a batch is too large. The kernels themselves check no bounds."""
        if (
            len(batch.tokens) > self.max_rows
            or len(batch.output_rows) > self.max_output_rows
            or batch.positions.max() >= self.context_length
        ):
            raise ValueError(f"the batch exceeds {self}")


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm."""

    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    """The KV cache and the parameters of one layer's attention."""

    kv: torch.Tensor  # The pool at this layer: [page, kv_head, K/V, token, dim].
    num_heads: int  # The number of query heads.
    rope: torch.Tensor  # [position, dim]: the cosines, and then the sines.
    window: int | None = None  # A query sees this many positions, including its own.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    first_key: int = 0  # A key before this position is hidden from every query but its own.


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts routes its rows.

    A row's weights are the softmax of its router logits. The row goes to the `top_k` experts with
    the largest logits, and the lower index wins a tie.
    """

    top_k: int
    normalize: bool  # Whether the chosen weights are scaled to add up to 1.
    # The experts whose matrices this rank has. They are the groups, counted from 0.
    local_experts: range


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

    def pin(self, values: torch.Tensor) -> torch.Tensor:
        """Return a copy in host memory that `replace` can read without waiting. Any thread may."""

    def replace(self, stack: Stack, index: int, blocks: Sequence[Block]) -> None:
        """Overwrite matrix `index` of an unquantized stack, in place, with blocks and zeros.

        Only the steps that are started after this call see the new weights.
        """

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Convert a norm's weight, a bias or a rope table to the back end's type and device."""

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> torch.Tensor:
        """Allocate the KV pool. No result may depend on a part of it that was never written."""

    def compile(self, forward: Forward, limits: Limits) -> Program:
        """Turn a forward pass into a program that runs any batch within the limits."""

    # The forward pass.

    def embed(self, table: Matrix, inputs: Inputs, first: int = 0) -> Rows:
        """Look up the batch's tokens in a table of floats or of int8.

        The table's first row is token `first`. A token that the table lacks gets zeros.
        """

    def linear(self, x: Rows, weight: Matrix, bias: torch.Tensor | None = None) -> Rows:
        """Return `x @ weight.T + bias`."""

    def add_rms_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """Return `norm(x + residual)` and `x + residual`. This may overwrite `residual`."""

    def rope_and_store(self, qkv: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Norm and rotate queries and keys, store the keys and values, and return the queries."""

    def attend(self, queries: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Compute causal attention over the keys and values in the pool."""

    def silu_mul(self, gate_up: Rows) -> Rows:
        """Return the SiLU of each row's first half, times its second half."""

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

        Only `grouped_linear`, `silu_mul` and `combine` accept such rows.
        """

    def grouped_linear(self, members: Rows, stack: Stack, groups: Groups) -> Rows:
        """Multiply each member, which is a row from `spread`, by its group's matrix in `stack`."""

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

        The token with the largest `probability / noise` is drawn. `reference.py` defines the noise.
        """

    def fence(self, samples: Samples) -> Fence:
        """Return a fence that passes once the work started so far has finished.

        By then `samples` have been copied to the host.
        """
