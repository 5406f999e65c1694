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
# An adapter is served this much longer after it has lost its name, or a gateway last asked for it.
_GRACE_SECONDS = 10.0
_MAX_UNLOADED_ENTRIES = 256
_MAX_QUOTED_PATH_CHARACTERS = 160


class LoraManager:
    """Loads and frees adapters on all ranks, as the list of named adapters changes.

    Requests refer to an adapter by the digest of its content, so a name can be given to other
    weights while they run. Their gateway then calls `Retain` until they end, in case they have to
    move here. An unloaded adapter's entry stays in the list, without a path, so that an older entry
    cannot bring it back.
    """

    def __init__(self, config: WorkerConfig, engine: EngineCore, rank_group: RankGroup) -> None:
        self._config = config
        self._engine = engine
        self._rank_group = rank_group
        self.entries: dict[str, pb.Adapter] = {}  # by name, in the order of their changes
        self._last_wanted_at: dict[str, float] = {}  # by digest
        # The loads that `Retain` has started, by digest. Each ends in its error message, or "".
        self._reloads: dict[str, asyncio.Task[str]] = {}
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
                    self._check_room_for(entry.name)
                    entry.digest = await self._load(entry.path, entry.digest)
            except SplitserveError as error:
                if not entry.digest:
                    raise
                if not previous or previous.problem != str(error):
                    logger.warning("not serving the adapter %s: %s", entry.name, error)
                entry.problem = str(error)
            self._record(entry)
            return entry

    async def Retain(self, request: pb.RetainRequest, context: object) -> pb.RetainResponse:
        problems = {}
        for digest, path in request.paths.items():
            self._last_wanted_at[digest] = time.monotonic()
            if digest in self._engine.adapters:
                continue
            if digest not in self._reloads:
                self._reloads[digest] = asyncio.create_task(self._reload(path, digest))
            elif self._reloads[digest].done():
                problems[digest] = self._reloads[digest].result()
        return pb.RetainResponse(problems=problems)

    async def free_unused_forever(self) -> None:
        """Keep freeing adapters that no sequence uses and none has wanted for `_GRACE_SECONDS`."""
        while self._config.serves_adapters:
            await asyncio.sleep(_GRACE_SECONDS / 4)
            async with self._lock:
                self._note_named_digests()
                cutoff = time.monotonic() - _GRACE_SECONDS
                self._last_wanted_at = {
                    digest: wanted_at
                    for digest, wanted_at in self._last_wanted_at.items()
                    if wanted_at > cutoff
                }
                self._reloads = {
                    digest: task
                    for digest, task in self._reloads.items()
                    if digest in self._last_wanted_at or not task.done()
                }
                self._engine.adapters.intersection_update(self._last_wanted_at)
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
            self._last_wanted_at[entry.digest] = time.monotonic()

    def _check_room_for(self, name: str) -> None:
        others = [other for other in self.entries.values() if other.path and other.name != name]
        if len(others) >= self._config.max_loaded_loras:
            raise InvalidRequestError(f"{len(others)} adapters are loaded: see --max-loaded-loras")

    async def _reload(self, path: str, digest: str) -> str:
        """Load an adapter that has no name. Return the error message, or "" if there is none."""
        if not path:
            return "its path is not known"
        async with self._lock:
            try:
                await self._load(path, digest)
            except SplitserveError as error:
                return str(error)
        return ""

    async def _load(self, path: str, expected_digest: str) -> str:
        """Load an adapter on every rank, let requests use it, and return its digest."""
        request = pb.LoadAdapterRequest(path=path)
        try:
            responses = await self._rank_group.call_all("LoadAdapter", request)
        except InvalidRequestError as error:
            # gRPC carries only the start of a message, and a long path would push the cause out.
            raise InvalidRequestError(str(error).replace(path, _shorten(path))) from error
        digest: str = expected_digest or responses[0].digest
        if any(response.digest != digest for response in responses):
            raise InvalidRequestError(f"{_shorten(path)} has other weights here than elsewhere")
        self._engine.adapters.add(digest)
        return digest


def _shorten(path: str) -> str:
    is_short = len(path) <= _MAX_QUOTED_PATH_CHARACTERS
    return path if is_short else f"...{path[-_MAX_QUOTED_PATH_CHARACTERS:]}"
