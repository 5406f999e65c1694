"""Puts the tokens of a prompt's images where its text has their marks.

The text gets each image's markup, with one image token for each tile. After it is tokenized, each
of those is repeated for all of its tile's tokens. An image token that a caller has typed stays an
ordinary token.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from splitserve.common.image_marks import IMAGE_MARK
from splitserve.gateway.budget import checkpoint
from splitserve.gateway.images.loader import LoadedImage
from splitserve.gateway.schema.base import invalid
from splitserve.request import ImageSpan

Images: TypeAlias = Mapping[str, LoadedImage]  # by their marks


class TextWithImages(NamedTuple):
    """A prompt's text with its images' markup, and what each image token there stands for."""

    text: str
    token_id: int
    tiles: list[ImageSpan | None]  # None for a token that is only text

    @property
    def num_added_tokens(self) -> int:
        """Return how many tokens `expand` adds."""
        return sum(tile.num_tokens - 1 for tile in self.tiles if tile)

    def expand(self, token_ids: list[int]) -> list[int]:
        """Return the text's token ids, with each tile's token repeated."""
        if token_ids.count(self.token_id) != len(self.tiles):
            raise invalid("prompt", "the tokenizer does not keep the image tokens of this text")
        expanded: list[int] = []
        start = 0
        for tile in self.tiles:
            checkpoint()
            position = token_ids.index(self.token_id, start)
            expanded += token_ids[start:position]
            expanded += [self.token_id] * (tile.num_tokens if tile else 1)
            start = position + 1
        return expanded + token_ids[start:]

    def locate(self, token_ids: list[int]) -> tuple[ImageSpan, ...] | None:
        """Return the tiles' places in expanded ids, or None if these lack the right tokens."""
        if token_ids.count(self.token_id) != len(self.tiles) + self.num_added_tokens:
            return None
        spans = []
        end = 0
        for tile in self.tiles:
            checkpoint()
            start = token_ids.index(self.token_id, end)
            end = start + (tile.num_tokens if tile else 1)
            if token_ids[start:end].count(self.token_id) < end - start:
                return None
            if tile:
                spans.append(tile._replace(start=start))
        return tuple(spans)


def with_marks(text: str, images: Sequence[LoadedImage]) -> str:
    """Return a plain prompt with an image's mark in the place of each of the model's own."""
    placeholder = images[0].processor.placeholder
    first, *pieces = text.split(placeholder, len(images) + 1)
    if len(pieces) != len(images):
        reason = f"the text must have {placeholder} once for each of its {len(images)} images"
        raise invalid(images[0].source.path, reason)
    return first + "".join(
        image.source.mark + piece for image, piece in zip(images, pieces, strict=True)
    )


def with_markup(
    text: str, images: Images, mark_tokens: Callable[[str], str], max_tokens: int
) -> TextWithImages | None:
    """Replace the marks in a text, each with any placeholder that a template has put before it.

    `mark_tokens` makes control tokens count as real. Return None if the images are more than
    `max_tokens` tokens.
    """
    processor = next(iter(images.values())).processor
    token = mark_tokens(processor.image_token)
    placeholder = re.escape(mark_tokens(processor.placeholder))
    pieces = []
    tiles: list[ImageSpan | None] = []
    start = 0
    for match in re.finditer(rf"(?:{placeholder}(\s*))?({IMAGE_MARK.pattern})", text):
        checkpoint()
        if image := images.get(match[2]):
            max_tokens -= image.layout.num_tokens
            if max_tokens < 0:
                return None
            pieces += [
                text[start : match.start()],
                mark_tokens(image.layout.markup),
                match[1] or "",
            ]
            tiles += [None] * text.count(token, start, match.start()) + list(image.layout.tiles)
            start = match.end()
    tiles += [None] * text.count(token, start)
    return TextWithImages("".join(pieces) + text[start:], processor.spec.image_token, tiles)


def spans_after(spans: Sequence[ImageSpan], num_dropped: int) -> tuple[ImageSpan, ...]:
    """Return the places of a prompt's tiles once its first tokens are dropped."""
    if any(span.start < num_dropped < span.end for span in spans):
        raise invalid("truncate_prompt_tokens", "would cut an image in two")
    kept = (span for span in spans if span.start >= num_dropped)
    return tuple(span._replace(start=span.start - num_dropped) for span in kept)
