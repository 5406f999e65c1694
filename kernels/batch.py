"""What one step computes, and the limits that every step stays within."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

MAX_STEPS_IN_FLIGHT = 2
NO_ADAPTER = -1  # in place of the slot of a LoRA adapter
# In place of a state page that a sequence does not hold. No sequence is given this page, so reading
# it gives finite numbers, which a weight of zero hides.
NO_STATE_PAGE = 0
NO_ROW = -1  # in place of a row of a table
NUM_ROPE_AXES = 3  # M-RoPE's time, height and width
NO_ENTRIES = np.zeros(0, np.int32)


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
    adapters: NDArray[np.int32]  # [row]: the slot of its LoRA adapter, or `NO_ADAPTER`.
    # A model with a state pool also needs these. Each entry of `pages` has a state page.
    state_pages: NDArray[np.int32] = NO_ENTRIES
    draft_starts: NDArray[np.int32] = NO_ENTRIES  # [sequence]: its rows from here on are a draft.
    # Images need the rest. Each is empty if no row of the batch has a use for it.
    table_rows: NDArray[np.int32] = NO_ENTRIES  # [row]: see `load_rows`. It may be `NO_ROW`.
    rope_positions: NDArray[np.int32] = NO_ENTRIES  # [row * axis], for a layer with `rope_axes`
    # [row]: the last position that it sees in a `two_way` layer. Within a sequence it never falls.
    last_keys: NDArray[np.int32] = NO_ENTRIES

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
