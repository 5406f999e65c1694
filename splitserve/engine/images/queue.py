"""Asks for the pixels that running prompts need, and encodes them a turn at a time.

A request names its tiles, and carries no pixels. A worker lists in its reports the tiles that it
must encode, and any gateway that has one sends it. So pixels never go to a worker that finds the
pages in a cache or on another worker. All of this runs on the engine's thread.
"""

import itertools
import logging
from typing import NamedTuple

from splitserve.engine.scheduling import pacing
from splitserve.engine.scheduling.batching import placed
from splitserve.engine.scheduling.fairness import in_turns
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.step import Step
from splitserve.errors import InvalidRequestError, SplitserveError, first_line
from splitserve.models.vision.tower import Encoding, VisionTower
from splitserve.request import ImageSpan, Request, Tile

logger = logging.getLogger(__name__)
_MAX_TILES = 8  # whose pixels are here, or have been asked for
_LEARNING_RATE = 0.3


class _Want(NamedTuple):
    """A request for a tile's pixels."""

    number: int  # A gateway answers each number once.
    since: float
    num_bytes: int


class ImageQueue:
    """Fills a scheduler's `EncoderCache`. Call `plan` after each launch, and then `encode`."""

    def __init__(
        self,
        tower: VisionTower,
        scheduler: Scheduler,
        *,
        pixel_seconds: float,
        reuse: bool,
        adapting_tower: set[str],
    ) -> None:
        """Fail a prompt whose pixels take longer than `pixel_seconds` to come."""
        # Other threads read these two. The first is replaced whole.
        self.wants: dict[bytes, _Want] = {}
        self.backlog_seconds = 0.0
        self._tower = tower
        self._scheduler = scheduler
        self._table = scheduler.table
        self._pixel_seconds = pixel_seconds
        self._reuse = reuse
        self._adapting_tower = adapting_tower
        self._numbers = itertools.count(1)
        self._pixels: dict[bytes, Tile] = {}
        self._needed: dict[bytes, tuple[ImageSpan, Sequence]] = {}  # each prompt's next, in turn
        self._encoding: Encoding | None = None
        self._seconds_per_work = 0.0  # until the first turn has been timed

    def check(self, request: Request) -> None:
        """Raise unless a request's tiles can be computed. Any thread may call this."""
        if request.adapter in self._adapting_tower:
            raise InvalidRequestError(
                "the adapter has weights for the vision tower, which are not implemented", "model"
            )
        end = 0
        for span in request.images:
            if span.start < end or not self._tower.takes(span):
                raise InvalidRequestError(
                    f"the vision tower cannot take a tile of {span.height} by {span.width} tokens"
                )
            end = span.end
        if end > len(request.prompt) - (request.params is not None):
            raise InvalidRequestError("a prompt must go on after its last image")
        if self._table.images.is_two_way and request.scoring and request.scoring.start < end:
            raise InvalidRequestError("this model gives prompt logprobs only after the last image")

    def supply(self, key: bytes, tile: Tile) -> None:
        """Take a tile's pixels, if they are still wanted."""
        self._table.totals.pixel_bytes += len(tile.data)
        want = self.wants.get(key)
        if want and len(tile.data) == want.num_bytes:
            self._pixels[key] = tile
            self.wants = {other: item for other, item in self.wants.items() if other != key}

    def plan(self) -> bool:
        """Decide which tiles to ask for and which to encode. Return whether one is in progress."""
        table = self._table
        cache = table.images
        prompts = [
            sequence for sequence in table.running if sequence.images and sequence.images_left
        ]
        if prompts:  # One that has no place in the step would never let go of its tile.
            with_place = set(placed(table, self._scheduler.policy))
            prompts = [prompt for prompt in prompts if prompt in with_place]
        missing = {
            prompt: cache.missing(prompt, prompt.num_scheduled_tokens)
            for prompt in in_turns(prompts, table.usage)
        }
        self._needed = {}
        for prompt, spans in missing.items():
            if spans and spans[0] == prompt.images_left[0]:
                self._needed.setdefault(spans[0].key, (spans[0], prompt))
        if self._encoding and self._encoding.span.key not in self._needed:
            self._encoding = None
        if not self._reuse:
            cache.flush(table.pinned_tiles())
        self._encoding = self._encoding or self._begin_next(prompts)
        self._ask_for([span for spans in missing.values() for span in spans[:2]])
        tiles = {span.key: span for spans in missing.values() for span in spans}
        work = sum(map(self._tower.work_of, tiles.values()))
        self.backlog_seconds = work * self._seconds_per_work
        cache.is_awaited = self._encoding is not None
        return cache.is_awaited

    def encode(self, last_step: Step | None) -> None:
        """Run one turn of the tile in progress. No step may be in flight."""
        encoding = self._encoding
        assert encoding
        table = self._table
        _, prompt = self._needed[encoding.span.key]
        start_time = table.clock()
        prompt.stats.enter("prefill", start_time)
        max_work = self._seconds_per_work and self._turn_seconds(last_step) / self._seconds_per_work
        try:
            work = encoding.advance(max_work)
        except Exception as error:
            logger.exception("an image could not be encoded")
            table.fail(prompt, SplitserveError(f"the vision tower failed: {first_line(error)}"))
            self._encoding = None
            return
        self._tower.wait()
        seconds = table.clock() - start_time
        prompt.stats.encode_seconds += seconds
        self._scheduler.timer.record_encoding(seconds)
        table.usage.add_tokens(prompt, seconds / self._scheduler.timer.rates.prompt_token)
        # A turn that the tile's end has cut short says little of the rate.
        weight = _LEARNING_RATE * min(1, work / max_work) if max_work else 1
        self._seconds_per_work += weight * (seconds / work - self._seconds_per_work)
        if encoding.is_done:
            table.images.add(encoding.span.key, encoding.output)
            table.totals.encoded_tokens += encoding.span.num_tokens
            self._encoding = None

    def _turn_seconds(self, last_step: Step | None) -> float:
        """Return the time of a chunk of a prompt, or with streams what their target gap leaves."""
        policy = self._scheduler.policy
        rates = self._scheduler.timer.rates
        streams = [sequence for sequence in self._table.running if sequence.is_decoding]
        if not streams:
            return rates.prompt_seconds(0, policy.prompt_budget)
        slack = pacing.slack_seconds(policy, rates, pacing.stream_seconds(rates, streams))
        has_prompts = last_step and pacing.work_of_step(last_step.slices.values()).prompt_tokens
        return slack / 2 if has_prompts else slack

    def _begin_next(self, prompts: list[Sequence]) -> Encoding | None:
        pinned = {prompt.images_left[0].key for prompt in prompts}
        for key, (span, _) in self._needed.items():
            if key in self._pixels:
                if not self._table.images.make_room(span.num_tokens, pinned):
                    return None
                return self._tower.begin(span, self._pixels.pop(key))
        return None

    def _ask_for(self, upcoming: list[ImageSpan]) -> None:
        """Keep the pixels and the wants of only these tiles, and add wants while there is room."""
        now = self._table.clock()
        in_order = [span for span, _ in self._needed.values()] + upcoming
        spans = {span.key: span for span in in_order}
        if self._encoding:
            del spans[self._encoding.span.key]
        self._pixels = {key: tile for key, tile in self._pixels.items() if key in spans}
        wants = {key: want for key, want in self.wants.items() if key in spans}
        for index, (key, span) in enumerate(spans.items()):
            has_room = index == 0 or len(wants) + len(self._pixels) < _MAX_TILES
            if has_room and key not in wants and key not in self._pixels:
                num_bytes = 3 * span.num_tokens * self._tower.spec.token_pixels**2
                wants[key] = _Want(number=next(self._numbers), since=now, num_bytes=num_bytes)
        for key, (_, prompt) in self._needed.items():
            if key in wants and now - wants[key].since > self._pixel_seconds:
                self._table.fail(prompt, SplitserveError("no gateway has sent an image's pixels"))
                del wants[key]
        if wants != self.wants:
            self.wants = wants
