"""Turns a worker's report into what the placer and the balancer need of it."""

from splitserve.common.rates import Rates
from splitserve.gateway.cluster.balancer import Sample
from splitserve.gateway.cluster.placement import Outlook
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc.wire import fields_of

_MIN_DECODE_SHARE = 0.1  # for a target gap that not even an empty step can keep


def outlook_of(info: pb.InfoResponse) -> Outlook | None:
    """Return a worker's outlook, or None if it is of a version that reports no rates."""
    if not info.HasField("rates"):
        return None
    return Outlook(
        rates=Rates(**fields_of(info.rates)),
        backlog_seconds=info.load.backlog_seconds,
        stream_step_seconds=info.load.stream_step_seconds,
        prompt_share=info.load.prompt_share,
        chunk_tokens=info.chunk_tokens,
        bytes_per_token=info.page_bytes / info.page_size_tokens,
        links=dict(info.links),
        core_table=info.core_table,
    )


def _fullness(info: pb.InfoResponse) -> float:
    """Return the share of its places or of its pool that a worker's replies need.

    A request holds both from when its prompt is sent for. But it may be waiting only for lack of
    prefill workers, so until it runs it counts for half a place.
    """
    load = info.load
    if info.role == "prefill":  # Any replies that it has are soon over.
        return 0
    places = (load.running + load.waiting / 2) / max(1, info.max_running_requests)
    return max(places, info.pages.held / max(1, info.pages.total))


def sample_of(info: pb.InfoResponse) -> Sample:
    """Return a worker's sample. One of an older version shows no work, and keeps its role."""
    fixed_share = info.rates.step / (info.target_gap_seconds or 1)
    return Sample(
        role=info.role,
        can_change=bool(info.start_role) and not info.role_obstacle,
        prompt_seconds=info.timing.prompt_seconds,
        decode_seconds=info.timing.decode_seconds,
        backlog_seconds=info.load.backlog_seconds,
        max_decode_share=max(_MIN_DECODE_SHARE, 1 - fixed_share),
        fullness=_fullness(info),
    )
