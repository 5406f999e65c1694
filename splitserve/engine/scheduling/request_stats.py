"""Counts a request's time and tokens, for the `Trace` that goes out with each output token."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeAlias

from splitserve.request import ImageSpan, Trace

Phase: TypeAlias = Literal["queue", "prefill", "transfer", "decode"]


class RequestStats:
    """Where one request's time went, and where its prompt tokens came from.

    Each moment counts in exactly one phase, and each prompt token counts once.
    """

    def __init__(self, prompt_length: int, now: float, images: Iterable[ImageSpan] = ()) -> None:
        self.encode_seconds = 0.0  # It is a part of the prefill phase.
        self.num_cached_tokens = 0
        self.num_recomputed_tokens = 0
        self.num_transferred_tokens = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.tier_tokens: Counter[str] = Counter()  # how many were loaded from each tier

        self._prompt_length = prompt_length
        self._num_image_tokens = sum(span.num_tokens for span in images)
        self._num_counted_tokens = 0  # prompt tokens, whether cached or computed
        self._first_miss = prompt_length  # No token from this position on counts as cached.
        self._seconds: dict[Phase, float] = {"queue": 0, "prefill": 0, "transfer": 0, "decode": 0}
        self._phase: Phase = "queue"
        self._phase_start = now
        self._shared_trace: Trace | None = None  # for as long as only decode time is added to it
        self._shared_trace_time = now

    def enter(self, phase: Phase, now: float) -> None:
        """Add the time up to now to the current phase, and begin `phase`."""
        if phase == self._phase == "decode":
            return  # This happens in every step, and `token_trace` adds the time when it must.
        self._shared_trace = None
        self._add_time(phase, now)

    def count_draft_tokens(self, *, drafted: int, accepted: int) -> None:
        """Count draft tokens that a step has checked, and those that were kept."""
        self.num_draft_tokens += drafted
        self.num_accepted_tokens += accepted
        self._shared_trace = None

    def token_trace(self, now: float) -> tuple[Trace, float]:
        """Return the trace for a token that is sampled now, and the decode ms that it lacks.

        A `Trace` is costly to build and to send, so the last one is reused while it still holds.
        """
        if self._shared_trace:
            return self._shared_trace, (now - self._shared_trace_time) * 1e3
        self._add_time("decode", now)
        self._shared_trace = self.trace()
        self._shared_trace_time = now
        return self._shared_trace, 0

    def reassign(self, phase: Phase, seconds: float) -> None:
        """Count the first `seconds` of the current phase under `phase` instead.

        A fill reports only afterwards how much of its time was queueing or transfer.
        """
        self._seconds[phase] += seconds
        self._phase_start += seconds

    def record_miss(self, position: int) -> None:
        """Record that another worker has to compute this request's tokens from `position` on.

        If the fill is retried and finds them in that worker's cache, they are not a cache hit.
        """
        self._first_miss = min(self._first_miss, position)

    def record_recomputed(self, start: int, end: int) -> None:
        """Record that matched tokens are computed again for lack of a snapshot.

        Those that a preempted sequence has already counted stay as they were.
        """
        start = max(start, self._num_counted_tokens)
        self.num_recomputed_tokens = max(
            self.num_recomputed_tokens, min(end, self._prompt_length) - start
        )

    def count_prompt_tokens(self, end: int, cached_end: int) -> int:
        """Count the prompt tokens before `end`, and return how many were not counted before.

        Those before `cached_end` came from a cache. Tokens that are computed or fetched again after
        a preemption stay as they were first counted.
        """
        end = min(end, self._prompt_length)
        hits_end = min(end, cached_end, self._first_miss)
        self.num_cached_tokens += max(0, hits_end - self._num_counted_tokens)
        num_new_tokens = max(0, end - self._num_counted_tokens)
        self._num_counted_tokens += num_new_tokens
        return num_new_tokens

    def trace(self) -> Trace:
        """Return the statistics up to the last change of phase, or the last token's new trace."""
        num_cached = self.num_cached_tokens
        # After a preemption, the tiers may have loaded some tokens twice.
        num_from_host = min(self.tier_tokens["host"], num_cached)
        num_from_storage = min(self.tier_tokens["storage"], num_cached - num_from_host)
        return Trace(
            cached=num_cached,
            computed=self._num_counted_tokens - num_cached,
            transferred=self.num_transferred_tokens,
            queue_ms=_milliseconds(self._seconds["queue"]),
            prefill_ms=_milliseconds(self._seconds["prefill"]),
            transfer_ms=_milliseconds(self._seconds["transfer"]),
            decode_ms=_milliseconds(self._seconds["decode"]),
            drafted=self.num_draft_tokens,
            accepted=self.num_accepted_tokens,
            cached_host=num_from_host,
            cached_storage=num_from_storage,
            recomputed=self.num_recomputed_tokens,
            image_tokens=self._num_image_tokens,
            encode_ms=_milliseconds(self.encode_seconds),
        )

    def _add_time(self, next_phase: Phase, now: float) -> None:
        self._seconds[self._phase] += max(0, now - self._phase_start)
        self._phase = next_phase
        self._phase_start = max(now, self._phase_start)


def _milliseconds(seconds: float) -> float:
    """Convert to milliseconds, rounded to the microsecond."""
    return round(seconds * 1e6) / 1e3
