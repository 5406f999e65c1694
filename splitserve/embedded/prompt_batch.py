"""Splits any number of prompts into requests, and puts their completions back in order."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from splitserve.client.messages import write_prompt, write_request
from splitserve.embedded.options import Settings, read_settings, with_images
from splitserve.embedded.selecting import with_best_choice
from splitserve.errors import InvalidRequestError
from splitserve.lang.gateway_backend import RuntimeEndpoint
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, collect
from splitserve.request import MAX_CHOICES

_MAX_REQUESTS_AT_ONCE = 256  # Each has a thread.
_MAX_REQUEST_BYTES = 16 << 20  # unless one prompt is larger, as with images


class Part(NamedTuple):
    """One request of a batch."""

    request: pb.GenerateRequest
    indices: list[int]  # the positions of its prompts in the caller's list
    settings: Settings


class PromptBatch:
    """Prompts, split into requests that stay within the gateway's limit on choices.

    The prompts are sent sorted, so that those with a prefix in common run together.
    """

    def __init__(
        self, backend: RuntimeEndpoint, prompt_or_prompts: Any, n: Any, keywords: Mapping[str, Any]
    ) -> None:
        """Prepare the requests. With a `choices_method`, this waits for `backend` to rank."""
        self._prompts, self.is_list = _as_prompt_list(prompt_or_prompts)
        settings = with_images(read_settings(n, keywords, len(self._prompts)), self.is_list)
        for index, prompt in enumerate(self._prompts):
            try:
                settings[index] = with_best_choice(backend, prompt, settings[index])
            except InvalidRequestError as error:
                raise self.of_prompt(index, error) from None
        groups: dict[str, list[int]] = {}  # the prompts that have equal settings
        for index in sorted(range(len(settings)), key=lambda index: repr(self._prompts[index])):
            groups.setdefault(settings[index].key, []).append(index)
        self.shares_settings = len(groups) <= 1
        self.parts = [
            part for group in groups.values() for part in self._split(group, settings[group[0]])
        ]
        self.num_at_once = min(len(groups), _MAX_REQUESTS_AT_ONCE)

    def result(self, replies: list[list[Chunk]]) -> Completion | list[Completion]:
        """Join each part's chunks into completions, in the order of the caller's prompts."""
        by_prompt: list[list[Completion]] = [[] for _ in self._prompts]
        for part, chunks in zip(self.parts, replies, strict=True):
            for completion in collect(chunks):
                index = part.indices[completion.choice // part.request.n]
                by_prompt[index].append(part.settings.finish(completion))
        in_order = (completion for completions in by_prompt for completion in completions)
        numbered = [replace(one, choice=choice) for choice, one in enumerate(in_order)]
        return numbered if self.is_list or len(numbered) > 1 else numbered[0]

    def of_prompt(self, index: int, error: InvalidRequestError) -> InvalidRequestError:
        """Return an error with its prompt's position, if the caller gave a list."""
        if not self.is_list:
            return error
        return InvalidRequestError(f"prompts[{index}]: {error}", error.field)

    def _split(self, indices: list[int], settings: Settings) -> Iterable[Part]:
        """Yield the requests for prompts that have equal settings."""
        try:
            empty_request = write_request([], settings.options)
        except InvalidRequestError as error:
            raise (error if self.shares_settings else self.of_prompt(indices[0], error)) from None
        size = max(1, MAX_CHOICES // max(1, empty_request.n))
        part = Part(copy.deepcopy(empty_request), [], settings)
        num_bytes = 0
        for index in indices:
            try:
                prompt = write_prompt(self._prompts[index], settings.options)
            except InvalidRequestError as error:
                raise self.of_prompt(index, error) from None
            num_bytes += prompt.ByteSize()
            if len(part.indices) == size or (part.indices and num_bytes > _MAX_REQUEST_BYTES):
                yield part
                part = Part(copy.deepcopy(empty_request), [], settings)
                num_bytes = prompt.ByteSize()
            part.request.prompts.append(prompt)
            part.indices.append(index)
        yield part


def _as_prompt_list(prompt_or_prompts: Any) -> tuple[list[Any], bool]:
    """Return a list of prompts, and whether the caller gave a list of them rather than one."""
    if isinstance(prompt_or_prompts, str | bytes | Mapping):
        return [prompt_or_prompts], False
    items = list(prompt_or_prompts)
    if items and isinstance(items[0], Mapping | Integral):  # One prompt, of messages or token ids.
        return [items], False
    return items, True
