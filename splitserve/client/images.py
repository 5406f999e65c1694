"""Turns an image on the caller's side into a URL that a gateway reads."""

import base64
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from splitserve.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

Image: TypeAlias = "str | os.PathLike[str] | bytes | PillowImage"

_MAX_PATH_CHARACTERS = 4096
# How PNG, JPEG, GIF and WebP files begin in base64.
_TYPES = {"iVBOR": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}


def image_url(image: Image) -> str:
    """Return the URL of an image: a local path, a file's bytes or base64, or a Pillow image.

    A URL is returned as it is. A path is read here, since a server never reads one for a client.
    """
    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return image
    is_base64 = isinstance(image, str) and image.startswith(tuple(_TYPES))
    if isinstance(image, str) and is_base64 and not os.path.exists(image[:_MAX_PATH_CHARACTERS]):
        text = image
    else:
        text = base64.b64encode(_file_of(image)).decode()
    kind = next((kind for start, kind in _TYPES.items() if text.startswith(start)), "png")
    return f"data:image/{kind};base64,{text}"


def _file_of(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).expanduser().read_bytes()
        except OSError as error:
            reason = f"cannot read the image {str(image)[:200]}: {error.strerror}"
            raise InvalidRequestError(reason) from error
    if not hasattr(image, "save"):
        raise TypeError(f"an image is a path, a URL, bytes or Pillow's, not {type(image).__name__}")
    file = io.BytesIO()
    # PNG has no CMYK. It keeps the EXIF block, which may turn the image.
    savable = image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image
    savable.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()
