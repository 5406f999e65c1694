"""What a step is given of a sequence: some of its tokens, and its page table."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from splitserve.request import ImageSpan, SamplingParams, Scoring

if TYPE_CHECKING:
    from splitserve.engine.logits_processor import LogitsProcessor

PageTable: TypeAlias = "array[int]"
"""The pages of a sequence, in order. Every step copies them all, which for an array is quick."""


def new_page_table(pages: Iterable[int] = ()) -> PageTable:
    """Return a page table of these pages, as 32-bit integers."""
    return array("i", pages)


@dataclass(slots=True)
class Slice:
    """The consecutive tokens of one sequence that one step computes.

    Nothing changes a finished slice. It is not frozen because that would make it slow to build.
    """

    tokens: list[int]
    start: int  # the position of the first token
    page_table: "PageTable | list[int]"  # from position 0 to the slice's last token
    # How to sample the next token. It is None if the slice stops short of the sequence's end.
    sampling_params: SamplingParams | None
    # Set if the step in flight is still sampling this slice's only token. It is the index of that
    # token among that step's outputs, and `tokens` holds a placeholder.
    carried_from: int | None = None
    logits_processor: "LogitsProcessor | None" = None  # only with `sampling_params`
    scoring: Scoring | None = None  # the prompt logprobs that this slice computes
    # How many of the last tokens are a draft. The step checks each by sampling at its position.
    num_draft_tokens: int = 0
    adapter: str = ""  # the digest of a LoRA adapter
    state_table: "PageTable | list[int] | None" = None  # as long as `page_table`, if there is one
    pooled_positions: range = range(0)  # those whose outputs go to the sequence's `Pooler`
    label_tokens: tuple[int, ...] = ()  # as in `Pooling`
    images: tuple[ImageSpan, ...] = ()  # all of the sequence's
    end: int = field(init=False)  # the position after the last token
    num_outputs: int = field(init=False)  # the length of `output_positions`
    # True for the usual slice: one token of the output, with no draft. Its commit is quicker.
    is_plain_decode: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.end = self.start + len(self.tokens)
        self.num_outputs = 1 + self.num_draft_tokens if self.sampling_params else 0
        if self.scoring:
            self.num_outputs += len(self.scoring.targets)
        if self.pooled_positions:
            self.num_outputs = len(self.pooled_positions)

    @property
    def num_scored_rows(self) -> int:
        """How many outputs it takes from a step's `score_budget`. Each sequence has one free."""
        if self.scoring:
            return len(self.scoring.targets)
        return len(self.pooled_positions[1:])

    @property
    def sampled_positions(self) -> range:
        """The positions that the step samples: each draft token's, and the one after the slice."""
        return (
            range(self.end - self.num_draft_tokens, self.end + 1)
            if self.sampling_params
            else range(0)
        )

    @property
    def output_positions(self) -> list[int]:
        """The positions whose logits are needed, first to score the prompt and then to sample."""
        if self.pooled_positions:
            return list(self.pooled_positions)
        scored = range(self.scoring.start, self.scoring.end) if self.scoring else ()
        return [*scored, *(position - 1 for position in self.sampled_positions)]
