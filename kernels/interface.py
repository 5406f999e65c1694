"""What a model asks of a back end.

A model's forward pass is written once, against `Kernels`. `Kernels.compile` turns it into a
`Program`: a back end may run the pass eagerly at each step, or record it once and replay it.
So a forward pass holds no tensor code of its own, and never looks inside `Rows` or `Inputs`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.kernels.quantized import Quantized

MAX_STEPS_IN_FLIGHT = 2

Rows: TypeAlias = Any
"""Activations, one row for each token, in the back end's own form."""
Matrix: TypeAlias = Any
"""A weight matrix in the back end's own layout."""
Stack: TypeAlias = Any
"""Matrices of one shape and type, one for each group: a layer's experts, or slots for adapters."""
Groups: TypeAlias = Any
"""The groups that each row belongs to, and its weight in each. A row in a group is a member."""
Inputs: TypeAlias = Any
"""A `Batch` in the back end's own form."""


class Batch(NamedTuple):
    """The tokens of one step. Each sequence has a run of rows, at consecutive positions."""

    tokens: NDArray[np.int32]  # [row]
    positions: NDArray[np.int32]  # [row]
    sequences: NDArray[np.int32]  # [row]: the sequence that the row belongs to
    row_starts: NDArray[np.int32]  # [sequence + 1]
    page_starts: NDArray[np.int32]  # [sequence + 1]: where its pages are in `pages`
    pages: NDArray[np.int32]  # every sequence's pages, from position 0 to its last row
    output_rows: NDArray[np.int32]  # the rows whose logits are wanted
    # Rows whose token the step before has sampled, and which of its samples each one takes.
    carried_rows: NDArray[np.int32]
    carried_from: NDArray[np.int32]
    adapters: NDArray[np.int32]  # [row]: the slot of its adapter, or -1

    def with_carried(self, previous: torch.Tensor | None) -> "Batch":
        """For a back end whose samples are on the host."""
        if previous is None or not len(self.carried_rows):
            return self
        tokens = self.tokens.copy()
        tokens[self.carried_rows] = previous.numpy()[self.carried_from]
        return self._replace(tokens=tokens)


class Sampling(NamedTuple):
    """How to draw one token from each row of logits."""

    temperature: NDArray[np.float32]  # 0 takes the first largest logit
    top_k: NDArray[np.int32]  # 0 keeps every token
    top_p: NDArray[np.float32]
    min_p: NDArray[np.float32]
    noise_keys: NDArray[np.int64]  # with a token's id, decides that token's noise
    first_ids: NDArray[np.int32]  # only the ids from this one
    end_ids: NDArray[np.int32]  # to just before this one are drawn
    top_logprobs: NDArray[np.int32]  # not 0 if the row's likeliest tokens are wanted

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Sampling":
        return cls(*map(np.array, zip(*rows, strict=True), SAMPLING_TYPES))


SAMPLING_TYPES = "float32", "int32", "float32", "float32", "int64", "int32", "int32", "int32"


class LogitEdits(NamedTuple):
    """Changes to the logits that a draw sees, and that logprobs do not. Rows are in order.

    An edit divides a positive logit by its scale, or multiplies a negative one, and then adds its
    offset. A logit has at most one. A mask removes the tokens whose bits are clear.
    """

    edit_rows: NDArray[np.int32]
    edit_tokens: NDArray[np.int32]
    edit_scales: NDArray[np.float32]
    edit_offsets: NDArray[np.float32]
    mask_rows: NDArray[np.int32]
    masks: NDArray[np.int32]  # [mask, word]


_NO_INTS, _NO_FLOATS = np.empty(0, np.int32), np.empty(0, np.float32)
NO_LOGIT_EDITS = LogitEdits(
    _NO_INTS, _NO_INTS, _NO_FLOATS, _NO_FLOATS, _NO_INTS, np.empty((0, 0), np.int32)
)


class Samples(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor  # under the model's own distribution; NaN if the logits are broken
    # One row for each that asked, likeliest first.
    top_tokens: torch.Tensor = torch.empty(0, dtype=torch.int32)
    top_logprobs: torch.Tensor = torch.empty(0)


NO_SAMPLES = Samples(torch.empty(0, dtype=torch.int32), torch.empty(0))


class Fence(Protocol):
    """The end of a step. Once it has passed, the step's pages may be read by anyone."""

    def passed(self) -> bool: ...

    def wait(self) -> Samples:
        """The step's samples, on the host."""


@dataclass(frozen=True)
class Finished:
    """The fence of a back end that has done its work by the time that it returns."""

    samples: Samples

    def passed(self) -> bool:
        return True

    def wait(self) -> Samples:
        return self.samples


class PoolShape(NamedTuple):
    """The pool is `[page, kv_head, layer, K/V, token, dim]`, so a page is one run of bytes.

    A back end may order the last two axes as it likes.
    """

    pages: int
    kv_heads: int
    layers: int
    sides: int
    page_size: int
    head_dim: int


@dataclass(frozen=True)
class Limits:
    """The largest batch that a program will be given."""

    rows: int
    sequences: int
    context: int
    scored: int = 0  # output rows besides one for each sequence

    @property
    def outputs(self) -> int:
        return self.sequences + self.scored

    def check(self, batch: Batch) -> None:
        """Kernels check no bounds, so a batch that is too large must not reach them."""
        if (
            len(batch.tokens) > self.rows
            or len(batch.output_rows) > self.outputs
            or batch.positions.max() >= self.context
        ):
            raise ValueError(f"the batch exceeds {self}")


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention."""

    kv: torch.Tensor  # the pool at this layer: [page, kv_head, K/V, token, dim]
    heads: int
    rope: torch.Tensor  # [position, dim]: the cosines, then the sines
    window: int | None = None  # a query sees this many positions, its own included
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    first_key: int = 0  # earlier positions are seen only by their own queries


@dataclass(frozen=True)
class Routing:
    """A row's weights are the softmax of its logits. It goes to the largest, or first of equals."""

    top: int
    normalize: bool  # whether the chosen weights are scaled to add up to 1
    held: range  # the experts whose matrices are here. They are the groups, counted from 0.


Forward: TypeAlias = Callable[[Inputs], Rows]
Exchange: TypeAlias = Callable[[torch.Tensor, torch.Tensor], None]
"""Talks to other ranks: reads the first tensor and fills the second. Rows may have gaps between."""


class Program(Protocol):
    def __call__(self, batch: Batch, previous: torch.Tensor | None = None) -> torch.Tensor:
        """Run the forward pass. `previous` is the tokens that the step before sampled.

        The result is valid until the next call.
        """


class Kernels(Protocol):
    @property
    def variant(self) -> str:
        """Back ends with the same variant give the same bits and lay pages out alike."""

    def matrix(self, weight: torch.Tensor | Quantized) -> Matrix:
        """Take in an `[out, in]` weight."""

    def stack(self, weights: Iterable[torch.Tensor | Quantized], count: int) -> Stack:
        """Take in `count` weights, one at a time. None has an `order`."""

    def replace(self, stack: Stack, index: int, weight: torch.Tensor) -> None:
        """Overwrite one matrix of floats, in place, for the steps that are started after this."""

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Take in a norm's weight, a bias or a rope table."""

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> torch.Tensor:
        """Allocate the KV pool. Kernels must ignore whatever its unwritten slots hold."""

    def compile(self, forward: Forward, limits: Limits) -> Program: ...

    def embed(self, table: Matrix, inputs: Inputs, first: int = 0) -> Rows:
        """The table is of floats, or int8. It begins at token `first`, and others get zeros."""

    def linear(self, x: Rows, weight: Matrix, bias: torch.Tensor | None = None) -> Rows: ...

    def add_rms_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """Return `norm(x + residual)` and `x + residual`. May overwrite `residual`."""

    def rope_and_store(self, qkv: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Norm and rotate queries and keys, write keys and values to the pool, return queries."""

    def attend(self, queries: Rows, layer: Attention, inputs: Inputs) -> Rows:
        """Causal attention over the keys and values in the pool."""

    def silu_mul(self, gate_up: Rows) -> Rows:
        """SiLU of each row's first half, times its second half."""

    def output_rows(self, x: Rows, inputs: Inputs) -> Rows: ...

    def top_groups(self, logits: Rows, routing: Routing) -> Groups: ...

    def adapter_groups(self, slots: int, inputs: Inputs, *, outputs_only: bool) -> Groups:
        """Each row, or each output row, is in the group of its adapter's slot, with weight 1."""

    def spread(self, x: Rows, groups: Groups) -> Rows:
        """A row for each member. Only `grouped_linear`, `silu_mul` and `combine` take such rows."""

    def grouped_linear(self, members: Rows, stack: Stack, groups: Groups) -> Rows:
        """Each member times its group's matrix."""

    def combine(self, members: Rows, groups: Groups, onto: Rows | None = None) -> Rows:
        """Add each row's members by weight, in the order of their groups. May overwrite `onto`."""

    def exchange(self, function: Exchange, x: Rows | None, width: int, inputs: Inputs) -> Rows:
        """As many rows as `x` has, or else the batch. Without `x` the function gets no columns."""

    def join(self, left: Rows | None, right: Rows) -> Rows:
        """A copy, with their columns side by side."""

    def store_states(self, x: Rows, states: torch.Tensor, inputs: Inputs) -> None:
        """Keep each row at its token's place in a float16 `[page, part, token, column]`."""

    def previous_states(self, states: torch.Tensor, width: int, inputs: Inputs) -> Rows:
        """What is kept for the token before each row's. Before the first there are zeros."""

    def sample(
        self, logits: torch.Tensor, sampling: Sampling, logit_edits: LogitEdits, /
    ) -> Samples:
        """Draw the token with the largest `probability / noise`, as the reference defines."""

    def fence(self, samples: Samples) -> Fence:
        """Mark the end of the work that has been started, and fetch its samples."""
