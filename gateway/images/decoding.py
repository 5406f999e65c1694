"""Makes upright RGB of an image's file, as a browser would show it on a white page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from splitserve.errors import first_line
from splitserve.gateway import budget
from splitserve.gateway.schema.base import invalid

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_MEMORY_PER_PIXEL = 14  # Pillow keeps four bytes for a pixel, and each step makes a copy.


@contextmanager
def decoded(data: bytes, path: str, max_pixels: int) -> Iterator[Image.Image]:
    """Give a file's first frame, and charge for it during the block. Errors name `path`."""
    with _blaming(path, max_pixels):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # This reads only the header.
    num_pixels = image.width * image.height
    if num_pixels > max_pixels:
        size = f"{image.width} by {image.height} pixels"
        raise invalid(path, f"has {size}, and --max-image-pixels is {max_pixels}")
    with budget.holding(_MEMORY_PER_PIXEL * num_pixels, "its images"):
        with _blaming(path, max_pixels):
            image.load()
            budget.checkpoint()
            ImageOps.exif_transpose(image, in_place=True)
            rgb = _as_rgb(image)
        del image
        budget.checkpoint()
        yield rgb


@contextmanager
def _blaming(path: str, max_pixels: int) -> Iterator[None]:
    """Turn Pillow's errors into the request's."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise invalid(path, "is not a PNG, JPEG, WebP or GIF file, or is damaged") from error
    except Image.DecompressionBombError as error:
        raise invalid(path, f"is too large: --max-image-pixels is {max_pixels}") from error
    except Exception as error:  # Its decoders raise errors of many kinds.
        raise invalid(path, f"is a damaged file: {first_line(error):.200}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
