"""How the workers of one machine share its cores.

Each worker owns some cores, and borrows the others while they are idle. A table in shared memory
says who is using each. An owner takes its core back by writing there, and the borrower's thread
leaves after its present task. Races are harmless: the table decides only how fast a step runs.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import BinaryIO

_SLOT_BYTES = 8


def new_table(cores: int) -> BinaryIO:
    table = open(os.memfd_create("splitserve-cores"), "r+b")  # noqa: SIM115 (the caller closes it)
    table.truncate(cores * _SLOT_BYTES)
    return table


def share_out(cores: int, workers: int) -> list[range]:
    """Each worker's own cores. Where there are too few, some own the same one."""
    starts = [cores * worker // workers for worker in range(workers + 1)]
    return [range(start, max(end, start + 1)) for start, end in pairwise(starts)]


class Cores:
    def __init__(self, owned: range, table_path: str | None = None) -> None:
        """Without a table there is nobody to borrow from."""
        if table_path:
            with open(table_path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
        else:
            memory = mmap.mmap(-1, owned.stop * _SLOT_BYTES)
        self.users = memoryview(memory).cast("q")  # for each core, a pid or 0
        self.user, self._owned = os.getpid(), owned

    @contextmanager
    def take(self) -> Iterator[list[int]]:
        """The cores to use for one job: our own, then the idle ones."""
        idle = [
            core for core, user in enumerate(self.users) if not user and core not in self._owned
        ]
        taken = [*self._owned, *idle]
        for core in taken:
            self.users[core] = self.user
        try:
            yield taken
        finally:
            for core in taken:
                if self.users[core] == self.user:
                    self.users[core] = 0
