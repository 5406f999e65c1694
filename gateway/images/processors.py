"""Resizes an image and cuts it into tiles, as its model was trained to see it.

transformers' processors for Pillow do the work, and need no torch. The pixels stay bytes, and a
worker normalizes them. Qwen's and Gemma 4's processors give only float patches, so for those we
take the size from transformers and resize to it.
"""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image, ImageOps

from splitserve.common.arithmetic import ceil_div
from splitserve.errors import StartupError, first_line
from splitserve.models.vision.spec import VisionSpec

_AS_BYTES = {"do_rescale": False, "do_normalize": False}
_MAX_QWEN_RATIO = 200  # of the sides


class Cut(NamedTuple):
    """An image as its model takes it."""

    tiles: list[NDArray[np.uint8]]  # Each is [y, x, RGB].
    markup: str  # its text in a prompt, with the image token once for each tile


class Processor(ABC):
    """One model's way with images."""

    hf_class: ClassVar[str]

    def __init__(self, folder: Path, spec: VisionSpec, tokenizer: Any, overrides: dict[str, Any]):
        """Read the settings in a model's folder. `tokenizer` is transformers'."""
        hf_class = getattr(transformers, self.hf_class)
        if unknown := overrides.keys() - hf_class.valid_kwargs.__annotations__.keys():
            raise ValueError(f"it has no setting {min(unknown)}")
        settings, _ = hf_class.get_image_processor_dict(folder)
        if "size" in overrides:  # These two would take its place.
            settings |= {"min_pixels": None, "max_pixels": None}
        self._hf = hf_class(**settings | overrides)
        self.spec = spec
        names = tokenizer.convert_ids_to_tokens([spec.image_token, *spec.surrounding_tokens])
        if not set(names) <= tokenizer.get_added_vocab().keys():
            raise ValueError("the tokenizer lacks the tokens for images")
        self.image_token: str = names[0]
        self._surrounding: list[str] = names[1:]

    def normalization(self) -> tuple[list[float], list[float]]:
        """Return each channel's scale and offset, which turn a byte into the tower's input."""
        hf = self._hf
        mean = np.broadcast_to(hf.image_mean if hf.do_normalize else 0.0, 3)
        deviation = np.broadcast_to(hf.image_std if hf.do_normalize else 1.0, 3)
        factor = hf.rescale_factor if hf.do_rescale else 1.0
        return (factor / deviation).tolist(), (-mean / deviation).tolist()

    @property
    @abstractmethod
    def placeholder(self) -> str:
        """What the model's chat template writes for an image."""

    @abstractmethod
    def cut(self, image: Image.Image) -> Cut:
        """Return the tiles of an RGB image."""

    @property
    def _whole_image(self) -> str:
        """The markup of an image that is one tile."""
        return self.image_token.join(self._surrounding)

    def _resized(self, image: Image.Image, height: int, width: int) -> Cut:
        tile = np.asarray(image.resize((width, height), self._hf.resample))
        return Cut([tile], self._whole_image)


class _Idefics3(Processor):
    """A grid of squares, and then the whole image in one more."""

    hf_class = "Idefics3ImageProcessorPil"
    _SEPARATOR = "<fake_token_around_image>"

    @property
    def placeholder(self) -> str:
        return self.image_token

    def cut(self, image: Image.Image) -> Cut:
        result = self._hf([[image]], do_pad=False, return_row_col_info=True, **_AS_BYTES)
        lines = [
            "".join(
                f"{self._SEPARATOR}<row_{row + 1}_col_{column + 1}>{self.image_token}"
                for column in range(result["cols"][0][0])
            )
            for row in range(result["rows"][0][0])
        ]
        whole = f"{self._SEPARATOR}<global-img>{self.image_token}{self._SEPARATOR}"
        markup = "\n".join([*lines, "", whole]) if lines else whole
        return Cut(_channels_last(result["pixel_values"][0]), markup)


class _Gemma3(Processor):
    """One square, and with pan and scan some crops after it."""

    hf_class = "Gemma3ImageProcessorPil"

    @property
    def placeholder(self) -> str:
        return self._surrounding[0]

    def cut(self, image: Image.Image) -> Cut:
        tiles = _channels_last(self._hf([image], **_AS_BYTES)["pixel_values"])
        markup = f"\n\n{self._whole_image}\n\n"
        if crops := " ".join([markup] * (len(tiles) - 1)):
            markup = (
                f"Here is the original image {markup} and here are some crops to help you see"
                f" better {crops}"
            )
        return Cut(tiles, markup)


class _Gemma4(Processor):
    """One tile of the image's shape, with a fixed budget of tokens."""

    hf_class = "Gemma4ImageProcessorPil"

    @property
    def placeholder(self) -> str:
        return self.image_token

    def normalization(self) -> tuple[list[float], list[float]]:
        scales, offsets = super().normalization()  # Its tower then maps 0 to -1, and 1 to 1.
        return [2 * scale for scale in scales], [2 * offset - 1 for offset in offsets]

    def cut(self, image: Image.Image) -> Cut:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        height, width = gemma4.get_aspect_ratio_preserving_size(
            height=image.height,
            width=image.width,
            patch_size=self.spec.patches.size,
            max_patches=self._hf.max_soft_tokens * self.spec.patches_per_token,
            pooling_kernel_size=self.spec.merge_size,
        )
        return self._resized(image, height, width)


class _Qwen(Processor):
    """One tile of about the image's own size."""

    hf_class = "Qwen2VLImageProcessorPil"

    @property
    def placeholder(self) -> str:
        return self._whole_image

    def cut(self, image: Image.Image) -> Cut:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = self.spec.token_pixels
        max_pixels = min(self._hf.size.longest_edge, self.spec.max_tile_tokens * side**2)
        if max(image.size) > _MAX_QWEN_RATIO * min(image.size):  # transformers would refuse it.
            length = min(max(image.size), _MAX_QWEN_RATIO * side)
            image = _as_strip(image, length, ceil_div(length, _MAX_QWEN_RATIO))
        height, width = smart_resize(
            image.height, image.width, side, self._hf.size.shortest_edge, max_pixels
        )
        return self._resized(image, height, width)


_CLASSES: dict[str, type[Processor]] = {
    "idefics3": _Idefics3,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "qwen": _Qwen,
}


def load_processor(
    folder: Path, spec: VisionSpec, tokenizer: Any, overrides: str | None
) -> Processor:
    """Return a model's processor, with some settings replaced by JSON. Raise `StartupError`."""
    try:
        processor = _CLASSES[spec.processor](folder, spec, tokenizer, json.loads(overrides or "{}"))
        processor.normalization()
        for tile in processor.cut(Image.new("RGB", (8, 1))).tiles:
            if tile.shape[0] % spec.token_pixels or tile.shape[1] % spec.token_pixels:
                raise ValueError("its tiles are not of a size that the vision tower takes")
    except OSError as error:
        raise StartupError("the model has no preprocessor_config.json") from error
    except Exception as error:  # transformers raises errors of many kinds for a wrong setting.
        raise StartupError(f"the image processor cannot be used: {first_line(error)}") from error
    return processor


def _channels_last(tiles: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    return [np.moveaxis(tile, 0, -1) for tile in tiles]


def _as_strip(image: Image.Image, length: int, thickness: int) -> Image.Image:
    """Scale a thin image to a length, and add white beside it up to a thickness."""
    is_wide = image.width > image.height
    own_thickness = max(1, min(image.size) * length // max(image.size))
    scaled = image.resize((length, own_thickness) if is_wide else (own_thickness, length))
    size = (length, thickness) if is_wide else (thickness, length)
    return ImageOps.pad(scaled, size, color="white")
