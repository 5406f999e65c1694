"""Rank 0 hands each step to the other ranks, which run it on their shards."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

from splitserve.engine.parallel.process_group import ProcessGroup
from splitserve.engine.runner import Launch, Pending, Runner, adapters_of, to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.errors import SplitserveError
from splitserve.request import Score


@dataclass(frozen=True)
class _InEarlierStages:
    """The last stage runs here, when the step's turn to be committed comes."""

    run: Callable[[], Launch]

    def passed(self) -> bool:
        return False

    def wait(self) -> list[Score | SplitserveError]:
        return self.run().wait()


class Leader:
    """A `Launcher`."""

    def __init__(self, runner: Runner, process_group: ProcessGroup) -> None:
        self._runner, self._world, self._stages = runner, process_group, process_group.shard.pp
        self.depth = self._stages if self._stages > 1 else runner.depth
        self._latest: Launch | None = None

    def launch(self, slices: Collection[Slice]) -> Pending:
        batch = to_batch(slices)
        self._runner.limits.check(batch)  # A fault after this point ends the worker.
        with self._world.fatal_on_error():
            if self._latest and len(batch.carried_rows):  # Only this rank has the samples.
                batch = batch.with_carried(self._latest.fence.wait().tokens)
            self._world.send_step(batch, adapters_of(slices))

        def run() -> Launch:
            with self._world.fatal_on_error():
                self._latest = self._runner.launch(slices)
            return self._latest

        return _InEarlierStages(run) if self._stages > 1 else run()

    def drain(self) -> None:
        self._runner.drain()


def follow(runner: Runner, process_group: ProcessGroup) -> NoReturn:
    while True:
        with process_group.fatal_on_error():
            runner.forward(*process_group.receive_step())
            runner.drain()  # A step's buffers on the host are reused by the next but one.
