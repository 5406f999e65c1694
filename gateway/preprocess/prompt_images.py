"""Loads the images of a request's prompts, before these are tokenized."""

from collections.abc import Sequence

from splitserve.common import page_hash
from splitserve.gateway.budget import TimeSlice
from splitserve.gateway.images.loader import ImageLoader, LoadedImage
from splitserve.gateway.preprocess.image_tokens import Images
from splitserve.gateway.preprocess.prompts import ContextLengthError, Prompt, field_of, images_of
from splitserve.gateway.tenants import current_tenant


async def load_images(
    loader: ImageLoader, prompts: Sequence[tuple[Prompt, str | None]], max_length: int | None
) -> Images:
    """Return the images of some prompts, each of which comes with its `cache_salt`.

    Give up on a prompt as soon as its images have more than `max_length` tokens.
    """
    sources = [images_of(prompt) for prompt, _ in prompts]
    for prompt_sources in sources:
        loader.check(prompt_sources)
    images: dict[str, LoadedImage] = {}
    time_slice = TimeSlice()
    for (prompt, cache_salt), prompt_sources in zip(prompts, sources, strict=True):
        num_tokens = 0
        for source in prompt_sources:
            await time_slice.yield_if_over()
            if source.mark not in images:
                # An adapter leaves the tower as it is, so it is no part of this.
                namespace = page_hash.namespace(cache_salt, "", current_tenant.get().cache_owner)
                images[source.mark] = await loader.load(source, namespace)
            num_tokens += images[source.mark].layout.num_tokens
            if max_length and num_tokens > max_length:
                size = f"{num_tokens} tokens or more in its images"
                raise ContextLengthError(size, max_length, field_of(prompt))
    return images
