"""Makes upright RGB of an image's file, as a browser would show it on a white page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from splitserve.errors import first_line
from splitserve.gateway import budget
from splitserve.gateway.schema.base import invalid

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_MEMORY_PER_PIXEL = 13  # Pillow keeps four bytes for a pixel, and each step makes a copy.
_MAX_SIDE = 65535  # as in JPEG. Resizing takes much memory for each pixel of a side.
# What makes a picture upright, by the orientation in its EXIF data.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def decoded(data: bytes, path: str, max_pixels: int) -> Iterator[Image.Image]:
    """Give a file's first frame, and charge for it during the block. Errors name `path`."""
    with _blaming(path, max_pixels):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # This reads only the header.
    num_pixels = image.width * image.height
    size = f"{image.width} by {image.height} pixels"
    if max(image.size) > _MAX_SIDE:
        raise invalid(path, f"has {size}, and a side may have {_MAX_SIDE}")
    if num_pixels > max_pixels:
        raise invalid(path, f"has {size}, and --max-image-pixels is {max_pixels}")
    with budget.holding(_MEMORY_PER_PIXEL * num_pixels, "its images"):
        with _blaming(path, max_pixels):
            image.load()
            budget.checkpoint()
            turn = _turn_of(image)
            rgb = _as_rgb(image)
        del image
        rgb = rgb if turn is None else rgb.transpose(turn)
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


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Return how a picture must be turned. Faulty EXIF data is common, and is ignored."""
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, and not scale them.
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, values >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
