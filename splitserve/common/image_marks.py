"""The text that stands for an image in a prompt, until the prompt is tokenized."""

import re
from collections.abc import Collection

from splitserve.common.transcript import Turns

IMAGE_MARK = re.compile(r"<image [0-9a-f]{32}>")


def image_mark(number: bytes) -> str:
    """Return the mark for the image that has this number of 16 bytes."""
    return f"<image {number.hex()}>"


def marks_in(turns: Turns, known: Collection[str]) -> list[str]:
    """Return each use of a known mark in a program's turns, in order."""
    if not known:  # Most programs have no image, and need no search.
        return []
    return [mark for turn in turns for mark in IMAGE_MARK.findall(turn.text) if mark in known]
