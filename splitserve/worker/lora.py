"""The adapters that a worker has, by name. Gateways keep the workers' lists alike."""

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
_MAX_UNLOADED = 256


class Adapters:
    def __init__(self, config: WorkerConfig, engine: EngineCore, rank_group: RankGroup) -> None:
        self._config, self._engine, self._rank_group = config, engine, rank_group
        self.named: dict[str, pb.Adapter] = {}
        self._last_named: dict[str, float] = {}  # by digest
        self._changing = asyncio.Lock()

    async def load_given(self) -> None:
        for given in self._config.lora_paths:
            name, _, path = given.partition("=")
            try:
                await self.set(pb.Adapter(name=name, path=path, stamp=time.time(), at_start=True))
            except SplitserveError as error:
                raise StartupError(f"--lora-paths: {error}") from error

    async def set(self, entry: pb.Adapter) -> pb.Adapter:
        """The later of two entries for a name stands. One without a digest is new to the fleet."""
        async with self._changing:
            known = self.named.get(entry.name)
            if known and not known.at_start and known.stamp > entry.stamp:
                return known
            entry.problem = ""
            try:
                if entry.path and entry.digest not in self._engine.adapters:
                    entry.digest = await self._load(entry)
            except SplitserveError as error:
                if not entry.digest:
                    raise
                if not known or known.problem != str(error):
                    logger.warning("not serving the adapter %s: %s", entry.name, error)
                entry.problem = str(error)
            self._note_named()
            self.named.pop(entry.name, None)
            self.named[entry.name] = entry
            for name in [n for n, own in self.named.items() if not own.path][:-_MAX_UNLOADED]:
                del self.named[name]
            return entry

    async def free_unused_forever(self) -> None:
        while self._config.serves_adapters:
            await asyncio.sleep(_GRACE_SECONDS / 4)
            async with self._changing:
                self._note_named()
                since = time.monotonic() - _GRACE_SECONDS
                self._last_named = {d: at for d, at in self._last_named.items() if at > since}
                self._engine.adapters.intersection_update(self._last_named)
                in_use = await self._engine.call(self._engine.scheduler.table.adapters_in_use)
                wanted = pb.KeepAdaptersRequest(digests=self._engine.adapters | in_use)
                await self._rank_group.ask("KeepAdapters", wanted)

    def _note_named(self) -> None:
        self._last_named |= {own.digest: time.monotonic() for own in self.named.values()}

    async def _load(self, entry: pb.Adapter) -> str:
        others = [name for name, own in self.named.items() if own.path and name != entry.name]
        if len(others) >= self._config.max_loaded_loras:
            raise InvalidRequestError(f"{len(others)} adapters are loaded: see --max-loaded-loras")
        loaded = await self._rank_group.ask("LoadAdapter", pb.LoadAdapterRequest(path=entry.path))
        digests = {each.digest for each in loaded} | {entry.digest or loaded[0].digest}
        if len(digests) > 1:
            raise InvalidRequestError(f"{entry.path} has other weights here than elsewhere")
        self._engine.adapters.add(digest := str(digests.pop()))
        return digest
