"""The figures of a worker that take time to get, sampled in the background for its reports."""

import asyncio
import time
from collections import deque

from splitserve.engine.scheduling.pacing import StepTimer
from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.rank_group import RankGroup

_SAMPLE_SECONDS = 1.0
_BUSY_WINDOW_SAMPLES = 5


class Gauges:
    """The share of the last few seconds that went to steps, and how full the tiers are."""

    def __init__(self) -> None:
        self.busy_share = 0.0
        self.tiers = pb.TierUsage()

    async def sample_busy_share(self, timer: StepTimer) -> None:
        """Keep `busy_share` up to date, until cancelled."""
        samples: deque[tuple[float, float]] = deque(maxlen=_BUSY_WINDOW_SAMPLES)
        while True:
            samples.append((time.monotonic(), timer.busy_seconds))
            await asyncio.sleep(_SAMPLE_SECONDS)
            first_time, first_busy_seconds = samples[0]
            share = (timer.busy_seconds - first_busy_seconds) / (time.monotonic() - first_time)
            self.busy_share = min(1.0, share)  # A step counts when it ends.

    async def sample_tiers(self, rank_group: RankGroup) -> None:
        """Keep `tiers` up to date, until cancelled. Ranks have their own memory, and one store."""
        while True:
            try:
                responses = await rank_group.call_all("Tiers", pb.TiersRequest())
            except SplitserveError:  # A rank is lost, which ends the worker.
                return
            ranks = [response.usage for response in responses]
            self.tiers = pb.TierUsage(
                host_bytes=sum(rank.host_bytes for rank in ranks),
                host_capacity_bytes=sum(rank.host_capacity_bytes for rank in ranks),
                storage_bytes=max(rank.storage_bytes for rank in ranks),
                storage_capacity_bytes=ranks[0].storage_capacity_bytes,
            )
            await asyncio.sleep(_SAMPLE_SECONDS)
