"""The faults of a chaos run."""

import asyncio
import itertools
import random
import signal
from collections import Counter
from collections.abc import Callable

from benchmarks.chaos.monitor import POLL_SECONDS, FleetError, describe_death
from benchmarks.fleet import Fleet, Member

# "cut off" unplugs one worker from the network, and "split" isolates the workers from each other.
_NETWORK_FAULTS = ["cut off", "split"]
# With or without those, the number of faults is odd, so that each comes to each role in turn.
_PROCESS_FAULTS = ["kill", "freeze", "drain", "kill gateway", "freeze"]
_ROLES = ["decode", "prefill"]
_FAULT_SECONDS = 1, 5  # Some freezes and partitions outlast the timeouts, and some do not.
_MIN_PAUSE_SECONDS = 0.5


class Faults:
    """Injects faults, which may overlap."""

    def __init__(self, fleet: Fleet, seed: int) -> None:
        self._fleet = fleet
        self._rng = random.Random(seed)
        self._faults_by_victim: dict[Member, str] = {}  # those that are still going on
        self.counts: Counter[str] = Counter()

    async def inject(self, num_faults: int, progress: Callable[[], float]) -> None:
        """Inject the faults at random points of the load, whose `progress` goes from 0 to 1."""
        faults = _NETWORK_FAULTS + _PROCESS_FAULTS if self._fleet.namespaces else _PROCESS_FAULTS
        points = sorted(self._rng.random() for _ in range(num_faults))
        async with asyncio.TaskGroup() as tasks:
            for point, fault, role in zip(points, itertools.cycle(faults), itertools.cycle(_ROLES)):
                await asyncio.sleep(_MIN_PAUSE_SECONDS)
                while progress() < point or not (candidates := self._possible_victims(fault, role)):
                    await asyncio.sleep(POLL_SECONDS)
                victim = self._rng.choice(candidates)
                self._faults_by_victim[victim] = fault
                tasks.create_task(self._harm(victim, fault))

    def _possible_victims(self, fault: str, role: str) -> list[Member]:
        if fault in _NETWORK_FAULTS and set(_NETWORK_FAULTS) & set(self._faults_by_victim.values()):
            return []  # One change to the bridge at a time.
        if fault == "kill gateway":
            members = self._fleet.gateways[
                1:
            ]  # The first must last, to show that it does not grow.
        else:
            members = [worker for worker in self._fleet.workers if worker.role == role]
        return [
            member for member in members if member.is_up and member not in self._faults_by_victim
        ]

    async def _harm(self, victim: Member, fault: str) -> None:
        self.counts[fault] += 1
        if fault in ("kill", "kill gateway"):
            await _stop_and_restart(victim, signal.SIGKILL, expected_code=-signal.SIGKILL)
        elif fault == "drain":
            await _stop_and_restart(victim, signal.SIGTERM, expected_code=0)
        elif fault == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
            await self._let_fault_last()
            victim.process.send_signal(signal.SIGCONT)
        elif fault == "cut off":
            self._fleet.plug(victim, connected=False)
            await self._let_fault_last()
            self._fleet.plug(victim, connected=True)
        else:
            self._fleet.isolate_workers(isolated=True)
            await self._let_fault_last()
            self._fleet.isolate_workers(isolated=False)
        del self._faults_by_victim[victim]

    async def _let_fault_last(self) -> None:
        await asyncio.sleep(self._rng.uniform(*_FAULT_SECONDS))


async def _stop_and_restart(victim: Member, signal_number: int, expected_code: int) -> None:
    victim.stop(signal_number)
    if await asyncio.to_thread(victim.process.wait) != expected_code:
        raise FleetError(describe_death(victim))
    victim.start()
