"""The shapes of the admin routes' replies, and those that dialects share.

Replies are written by hand, for speed. These types serve only the OpenAPI document, and a test
checks real replies against it.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict


def replies(whole: Any, events: str = "") -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses`, given the type of its reply, and what its events are."""
    described: dict[str, Any] = {"model": whole}
    if events:
        described["description"] = f"With `stream`, the reply is server-sent events: {events}"
        described["content"] = {"text/event-stream": {"schema": {"type": "string"}}}
    return {200: described}


class ErrorDetails(TypedDict):
    """What went wrong. `param` names the field at fault."""

    message: str
    type: str
    param: NotRequired[str | None]
    code: NotRequired[str]


class ErrorReply(TypedDict):
    """The body of any status from 400 on."""

    error: ErrorDetails
    type: NotRequired[str]


class CachedTokens(TypedDict):
    """How many of the prompt's tokens came from a cache, and how many stand for images."""

    cached_tokens: int
    image_tokens: NotRequired[int]


class Status(TypedDict):
    """A probe has passed."""

    status: str


class Version(TypedDict):
    """The version of splitserve."""

    version: str


class ServerLoad(TypedDict):
    """The choices that this gateway has in flight."""

    server_load: int


class Aborted(TypedDict):
    """How many requests were ended."""

    aborted: int


class RoleTaken(TypedDict):
    """The role that a worker has now."""

    worker: str
    role: str


class Flushed(TypedDict):
    """How many pages were dropped, over all workers."""

    flushed_pages: int


class Adapters(TypedDict):
    """The loaded adapters' paths by name, and by address why a worker did not follow."""

    success: bool
    loaded_adapters: dict[str, str]
    problems: dict[str, str]


class Figures(TypedDict):
    """The ten seconds before `time`. A figure is null if nothing was measured."""

    time: float
    first_token_p50_ms: float | None
    first_token_p99_ms: float | None
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    hit_rate: float | None
    output_tokens_per_second: float


class ServerHistory(TypedDict):
    """A point for every two seconds, with the oldest first."""

    points: list[Figures]


class Worker(TypedDict):
    """A worker that is up or draining. `rates` are the seconds that each unit of work takes."""

    role: str
    address: str
    adapters: dict[str, str]
    pid: int
    draining: bool
    max_length: int
    pages: dict[str, int]
    state_pages: dict[str, int]
    load: dict[str, float]
    totals: dict[str, int]
    transfers: dict[str, float]
    timing: dict[str, float]
    rates: dict[str, float]
    tiers: dict[str, int]
    target_itl_ms: float
    max_running_requests: int
    chunked_prefill_size: int
    page_size: int
    page_bytes: int


class UnavailableWorker(TypedDict):
    """A worker that is down, and why."""

    role: str
    address: str
    problem: str


class ServerInfo(TypedDict):
    """A gateway's load, and its workers."""

    model: str
    version: str
    requests_in_flight: int
    queued_tokens: int
    advice: str
    recent: Figures
    workers: list[Worker]
    unavailable_workers: list[UnavailableWorker]
