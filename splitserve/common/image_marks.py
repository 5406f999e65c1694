"""The text that stands for an image in a prompt, until the prompt is tokenized."""

import re

IMAGE_MARK = re.compile(r"<image [0-9a-f]{32}>")


def image_mark(number: bytes) -> str:
    """Return the mark for the image that has this number of 16 bytes."""
    return f"<image {number.hex()}>"
