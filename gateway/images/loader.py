"""Loads the images of a request, within its limits.

A file that the gateway has seen is only hashed: its `Layout` is remembered, and that is all that a
prompt needs. It is decoded again only if a worker asks for pixels that are no longer kept.
"""

import asyncio
import hashlib
import logging
import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from splitserve.config import GatewayConfig
from splitserve.errors import StartupError
from splitserve.gateway import budget
from splitserve.gateway.images.decoding import decoded
from splitserve.gateway.images.files import read_file
from splitserve.gateway.images.processors import Processor, load_processor
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.images import ImageSource
from splitserve.models.config import load_vision_spec
from splitserve.request import ImageSpan, Tile

logger = logging.getLogger(__name__)
_MAX_LAYOUTS = 8192
_MAX_PIXEL_BYTES = 128 << 20  # for all requests. The largest image has 50 MB.
_KEY_BYTES = 16


class Layout(NamedTuple):
    """All that a prompt needs of an image."""

    markup: str  # its text in a prompt, with the image token once for each tile
    tiles: tuple[ImageSpan, ...]  # Each starts at 0.

    @property
    def num_tokens(self) -> int:
        """How many tokens its tiles have together."""
        return sum(tile.num_tokens for tile in self.tiles)


class LoadedImage(NamedTuple):
    """An image of a request that is being served."""

    source: ImageSource
    data: bytes
    digest: bytes
    layout: Layout
    processor: Processor


class ImageLoader:
    """Loads images for one model, or refuses them if it cannot see. It runs on the event loop."""

    def __init__(
        self,
        config: GatewayConfig,
        processor: Processor | None = None,
        *,
        refusal: str = "this model takes only text",
    ) -> None:
        self.processor = processor
        self.on_decode: Callable[[], object] = lambda: None
        self._config = config
        self._refusal = refusal
        # Files wait here before they are charged for, or a few photos at once would get 429s.
        self._decoding = asyncio.Lock()
        # These three are by a file's digest.
        self._layouts: LRUCache[bytes, Layout] = LRUCache(_MAX_LAYOUTS)
        self._pixels: LRUCache[bytes, list[bytes]] = LRUCache(
            _MAX_PIXEL_BYTES, getsizeof=lambda tiles: min(_MAX_PIXEL_BYTES, sum(map(len, tiles)))
        )
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    def check(self, sources: Sequence[ImageSource]) -> None:
        """Refuse a prompt's images if the model cannot see, or if they are too many."""
        if sources and not self.processor:
            raise invalid(sources[0].path, f"is an image, but {self._refusal}")
        if len(sources) > (limit := self._config.max_images):
            reason = f"the prompt has {len(sources)} images, and --max-images is {limit}"
            raise invalid(sources[limit].path, reason)

    async def load(self, source: ImageSource, namespace: bytes) -> LoadedImage:
        """Load an image that `check` has passed. No work is shared between two namespaces."""
        assert self.processor
        data = await read_file(source, self._config.allowed_media_domains)
        digest = await budget.run_in_thread(partial(_hash, namespace, data))
        async with self._locks.setdefault(digest, asyncio.Lock()):
            if not (layout := self._layouts.get(digest)):
                layout, _ = await self._decode(source, data, digest)
        return LoadedImage(source, data, digest, layout, self.processor)

    def tile_readers(
        self, images: Iterable[LoadedImage]
    ) -> dict[bytes, Callable[[], Awaitable[Tile]]]:
        """Return a function that gives its pixels for each tile of some images, by its key."""
        return {
            tile.key: partial(self._tile, image, index)
            for image in images
            for index, tile in enumerate(image.layout.tiles)
        }

    async def _tile(self, image: LoadedImage, index: int) -> Tile:
        async with self._locks.setdefault(image.digest, asyncio.Lock()):
            if not (pixels := self._pixels.get(image.digest)):
                _, pixels = await self._decode(image.source, image.data, image.digest)
        return Tile(pixels[index], *image.processor.normalization())

    async def _decode(
        self, source: ImageSource, data: bytes, digest: bytes
    ) -> tuple[Layout, list[bytes]]:
        async with self._decoding:
            layout, pixels = await budget.run_in_thread(partial(self._cut, source, data, digest))
        self.on_decode()
        self._layouts[digest] = layout
        self._pixels[digest] = pixels
        return layout, pixels

    def _cut(self, source: ImageSource, data: bytes, digest: bytes) -> tuple[Layout, list[bytes]]:
        processor = self.processor
        assert processor
        with decoded(data, source.path, self._config.max_image_pixels) as image:
            cut = processor.cut(image)
        scales, offsets = processor.normalization()
        spans = []
        pixels = []
        for index, tile in enumerate(cut.tiles):
            budget.checkpoint()
            pixels.append(tile.tobytes())
            # Through the pixels, a key covers every setting, and the version of each library too.
            key = _hash(digest, struct.pack("<I6d", index, *scales, *offsets), pixels[-1])
            height, width = (size // processor.spec.token_pixels for size in tile.shape[:2])
            spans.append(ImageSpan(key, start=0, height=height, width=width))
        return Layout(cut.markup, tuple(spans)), pixels


def create_loader(config: GatewayConfig, folder: Path, tokenizer: Any) -> ImageLoader:
    """Return a model's loader. A model whose images cannot be processed still serves text."""
    if config.language_only:
        return ImageLoader(config, refusal="the server was started with --language-only")
    try:
        spec = load_vision_spec(folder, config.hf_overrides)
        if not spec or not tokenizer:
            return ImageLoader(config)
        processor = load_processor(folder, spec, tokenizer, config.mm_processor_kwargs)
    except StartupError as error:
        if config.mm_processor_kwargs:
            raise StartupError(f"--mm-processor-kwargs: {error}") from error
        logger.warning("images will be refused: %s", error)
        return ImageLoader(config, refusal="this model's settings for images cannot be used")
    return ImageLoader(config, processor)


def _hash(*parts: bytes) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(struct.pack("<Q", len(part)))
        hasher.update(part)
    return hasher.digest()[:_KEY_BYTES]
