"""The LoRA adapters that a worker has, by name. Gateways keep all workers' lists in sync."""

import asyncio
import logging
import time

from splitserve.config import WorkerConfig
from splitserve.engine.core import EngineCore
from splitserve.errors import InvalidRequestError, SplitserveError, StartupError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.rank_group import RankGroup

logger = logging.getLogger(__name__)
# An adapter that has lost its name is served this much longer, as not every gateway knows yet.
_GRACE_SECONDS = 10.0
_MAX_UNLOADED_ENTRIES = 256


class LoraManager:
    """Loads and frees adapters on all ranks, as the list of named adapters changes.

    Requests refer to an adapter by the digest of its content, so a name can be given to other
    weights while they run. An unloaded adapter's entry stays in the list, without a path, so that
    an older entry cannot bring it back.
    """

    def __init__(self, config: WorkerConfig, engine: EngineCore, rank_group: RankGroup) -> None:
        self._config = config
        self._engine = engine
        self._rank_group = rank_group
        self.entries: dict[str, pb.Adapter] = {}  # by name, in the order of their changes
        self._last_named_at: dict[str, float] = {}  # by digest
        self._lock = asyncio.Lock()

    async def load_from_flags(self) -> None:
        """Load the adapters of --lora-paths."""
        for name_and_path in self._config.lora_paths:
            name, _, path = name_and_path.partition("=")
            try:
                await self.set(pb.Adapter(name=name, path=path, stamp=time.time(), at_start=True))
            except SplitserveError as error:
                raise StartupError(f"--lora-paths: {error}") from error

    async def set(self, entry: pb.Adapter) -> pb.Adapter:
        """Load or unload an adapter as `entry` says, and return the entry now listed for its name.

        `entry` is ignored if the listed one has a later time stamp and is not from --lora-paths. An
        entry without a digest is new to the fleet, and is refused if it cannot be loaded. One that
        other workers already serve is listed even then, with the error in its `problem` field.
        """
        async with self._lock:
            previous = self.entries.get(entry.name)
            if previous and not previous.at_start and previous.stamp > entry.stamp:
                return previous
            entry.problem = ""
            try:
                if entry.path and entry.digest not in self._engine.adapters:
                    entry.digest = await self._load(entry)
            except SplitserveError as error:
                if not entry.digest:
                    raise
                if not previous or previous.problem != str(error):
                    logger.warning("not serving the adapter %s: %s", entry.name, error)
                entry.problem = str(error)
            self._record(entry)
            return entry

    async def free_unused_forever(self) -> None:
        """Keep freeing adapters that no sequence uses and no name has had for `_GRACE_SECONDS`."""
        while self._config.serves_adapters:
            await asyncio.sleep(_GRACE_SECONDS / 4)
            async with self._lock:
                self._note_named_digests()
                cutoff = time.monotonic() - _GRACE_SECONDS
                self._last_named_at = {
                    digest: named_at
                    for digest, named_at in self._last_named_at.items()
                    if named_at > cutoff
                }
                self._engine.adapters.intersection_update(self._last_named_at)
                in_use = await self._engine.call(self._engine.scheduler.table.adapters_in_use)
                request = pb.KeepAdaptersRequest(digests=self._engine.adapters | in_use)
                await self._rank_group.call_all("KeepAdapters", request)

    def _record(self, entry: pb.Adapter) -> None:
        """Put an entry last in the list. If too many are of unloaded adapters, drop the oldest."""
        self._note_named_digests()  # This starts the grace period of the weights that it replaces.
        self.entries.pop(entry.name, None)
        self.entries[entry.name] = entry
        unloaded = [name for name, listed in self.entries.items() if not listed.path]
        for name in unloaded[:-_MAX_UNLOADED_ENTRIES]:
            del self.entries[name]

    def _note_named_digests(self) -> None:
        for entry in self.entries.values():
            self._last_named_at[entry.digest] = time.monotonic()

    async def _load(self, entry: pb.Adapter) -> str:
        """Load an adapter on every rank, let requests use it, and return its digest."""
        others = [name for name, other in self.entries.items() if other.path and name != entry.name]
        if len(others) >= self._config.max_loaded_loras:
            raise InvalidRequestError(f"{len(others)} adapters are loaded: see --max-loaded-loras")
        request = pb.LoadAdapterRequest(path=entry.path)
        responses = await self._rank_group.call_all("LoadAdapter", request)
        digest: str = entry.digest or responses[0].digest
        if any(response.digest != digest for response in responses):
            raise InvalidRequestError(f"{entry.path} has other weights here than elsewhere")
        self._engine.adapters.add(digest)
        return digest
