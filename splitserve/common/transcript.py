"""A program's text so far, as turns. Roles become text only through a model's chat template."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from splitserve.request import shared_length

ROLES = "system", "user", "assistant"


class Turn(NamedTuple):
    role: str  # empty outside the roles
    text: str


# The last turn is open: new text joins it. A role ends when a turn without one follows it.
Turns: TypeAlias = tuple[Turn, ...]

EMPTY: Turns = (Turn("", ""),)


def with_text(turns: Turns, text: str) -> Turns:
    return *turns[:-1], Turn(turns[-1].role, turns[-1].text + text)


def joined(prefix: Turns, rest: Turns) -> Turns:
    """The first turn of `rest` continues the last of `prefix`."""
    return with_text(prefix, rest[0].text) + rest[1:] if rest else prefix


def after(prefix: Turns, whole: Turns) -> Turns:
    """What `joined` would add to the prefix to make the whole."""
    continued = whole[len(prefix) - 1]
    return Turn(continued.role, continued.text[len(prefix[-1].text) :]), *whole[len(prefix) :]


def messages(turns: Turns) -> list[dict[str, str]]:
    return [{"role": turn.role, "content": turn.text} for turn in turns if turn.role]


def common(transcripts: Sequence[Turns]) -> Turns:
    """Their longest prefix. All begin outside the roles, so there is one."""
    prefix = transcripts[0]
    for other in transcripts[1:]:
        same = shared_length(prefix, other)
        if same < min(len(prefix), len(other)) and prefix[same].role == other[same].role:
            role, text = prefix[same]
            prefix = *prefix[:same], Turn(role, text[: shared_length(text, other[same].text)])
        else:
            prefix = prefix[:same]
    return prefix
