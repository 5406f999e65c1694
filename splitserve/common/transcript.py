"""The text of an SGLang-style program so far, as a list of turns, each with a chat role.

No markers for the roles are stored, because only a model's chat template can write those.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from splitserve.request import shared_length

ROLES = ("system", "user", "assistant")


class Turn(NamedTuple):
    """A stretch of a program's text that has one role."""

    role: str  # one of ROLES, or empty for text outside any role
    text: str


Turns: TypeAlias = tuple[Turn, ...]
"""A transcript. Its last turn is open: new text joins it.

To close a role's turn, a turn without a role is added after it.
"""

EMPTY: Turns = (Turn("", ""),)


def with_text(turns: Turns, text: str) -> Turns:
    """Return the transcript with `text` added to its last turn."""
    open_turn = turns[-1]
    return (*turns[:-1], Turn(open_turn.role, open_turn.text + text))


def joined(prefix: Turns, rest: Turns) -> Turns:
    """Return `prefix` followed by `rest`, whose first turn continues the prefix's last turn."""
    if not rest:
        return prefix
    return with_text(prefix, rest[0].text) + rest[1:]


def suffix_after(prefix: Turns, whole: Turns) -> Turns:
    """Return what follows `prefix` in `whole`. This is the inverse of `joined`."""
    continued = whole[len(prefix) - 1]
    added_text = continued.text[len(prefix[-1].text) :]
    return (Turn(continued.role, added_text), *whole[len(prefix) :])


def messages(turns: Turns) -> list[dict[str, str]]:
    """Return the turns that have a role, as chat messages."""
    return [{"role": turn.role, "content": turn.text} for turn in turns if turn.role]


def common_prefix(transcripts: Sequence[Turns]) -> Turns:
    """Return the longest prefix that the transcripts share, which may end within a turn.

    Every transcript begins with a turn that has no role, so the result has at least one turn.
    """
    prefix = transcripts[0]
    for other in transcripts[1:]:
        prefix = _common_prefix_of_two(prefix, other)
    return prefix


def _common_prefix_of_two(first: Turns, second: Turns) -> Turns:
    num_equal = shared_length(first, second)
    equal_turns = first[:num_equal]
    if num_equal == min(len(first), len(second)):
        return equal_turns
    first_turn = first[num_equal]
    second_turn = second[num_equal]
    if first_turn.role != second_turn.role:
        return equal_turns
    shared_text = first_turn.text[: shared_length(first_turn.text, second_turn.text)]
    return (*equal_turns, Turn(first_turn.role, shared_text))
