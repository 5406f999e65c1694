"""The images in what callers send.

A prompt stays text until it is tokenized. Each image has a *mark* there, which keeps its place
through every rewrite and template.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from splitserve.common.image_marks import image_mark

_SAMPLE_STRIDE = 32 << 10
# Compressed data in base64, with any line breaks. Prose and token ids never look like this.
_BASE64_SAMPLE = re.compile(
    rb"(?=.{,127}[A-Z])(?=.{,127}[a-z])(?=.{,127}\d)[A-Za-z\d+/\\\r\n]{128}", re.DOTALL
)
_BASE64_BYTES_PER_TEXT_BYTE = 100  # for the same CPU time


@dataclass(eq=False)
class ImageSource:
    """An image as a request gives it."""

    url: str
    path: str = ""  # its place in the request, for errors
    part: int = 0  # its index in the content that it came in
    mark: str = field(default_factory=lambda: image_mark(secrets.token_bytes(16)))


class Text(str):
    """A text with images. A message's has their marks, and a prompt has the model's own."""

    images: tuple[ImageSource, ...]

    def __new__(cls, text: str, images: Iterable[ImageSource] = ()) -> Self:
        self = super().__new__(cls, text)
        self.images = tuple(images)
        return self


def images_in(text: str) -> tuple[ImageSource, ...]:
    """Return the images that come with a text."""
    return text.images if isinstance(text, Text) else ()


def with_images(text: str, images: Iterable[ImageSource]) -> str:
    """Return a text that comes with these images, if there are any."""
    sources = tuple(images)
    return Text(text, sources) if sources else text


def join_parts(parts: list[str | ImageSource]) -> str:
    """Return the parts of a message as one text. A line break separates two texts."""
    pieces = []
    for index, part in enumerate(parts):
        if isinstance(part, ImageSource):
            pieces.append(part.mark)
        else:
            pieces += ["\n", part] if index and isinstance(parts[index - 1], str) else [part]
    return with_images("".join(pieces), (part for part in parts if isinstance(part, ImageSource)))


def place_images(content: str, path: str) -> None:
    """Record where a request has some content, in those of its images that have no place yet."""
    for image in images_in(content):
        image.path = image.path or f"{path}.{image.part}"


def as_url(url_or_base64: str) -> str:
    """Return the URL for a field that may also hold a file as bare base64."""
    has_scheme = ":" in url_or_base64[:16]
    return url_or_base64 if has_scheme else f"data:;base64,{url_or_base64}"


def text_bytes(body: bytes | bytearray) -> int:
    """Estimate how much text would take as long to process as a body, which may have files."""
    offsets = range(_SAMPLE_STRIDE, len(body), _SAMPLE_STRIDE)
    num_file_bytes = _SAMPLE_STRIDE * sum(bool(_BASE64_SAMPLE.match(body, at)) for at in offsets)
    return len(body) - num_file_bytes + num_file_bytes // _BASE64_BYTES_PER_TEXT_BYTE
