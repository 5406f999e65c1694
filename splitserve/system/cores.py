"""Shares a machine's cores among its workers.

Each worker owns some cores, and borrows the others while they are idle. A table in shared memory
says who is using each core. An owner takes its core back by writing there, and the borrower's
thread leaves after its present task. Races are harmless: the table decides only how fast a step
runs.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import BinaryIO

from splitserve.system.host import open_memory_file

_SLOT_BYTES = 8


def new_table(num_cores: int) -> BinaryIO:
    """Create a table of idle cores, which other processes can open as /proc/PID/fd/FD.

    The table is an anonymous file in memory. It needs no writable folder, its writes never reach
    a disk, and it disappears with the last process that has it open.
    """
    table = open_memory_file("splitserve-cores")
    table.truncate(num_cores * _SLOT_BYTES)
    return table


def partition_cores(num_cores: int, num_workers: int) -> list[range]:
    """Return the cores that each worker owns. With too few cores, some workers share one."""
    starts = [num_cores * worker // num_workers for worker in range(num_workers + 1)]
    return [range(start, max(end, start + 1)) for start, end in pairwise(starts)]


class Cores:
    """The CPU cores that one worker owns, and the shared table of who is using each core."""

    def __init__(self, owned: range, table_path: str | None = None) -> None:
        """Map the table at `table_path`. Without one, the worker is alone and makes its own."""
        if table_path:
            with open(table_path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
        else:
            memory = mmap.mmap(-1, owned.stop * _SLOT_BYTES)
        self.users = memoryview(memory).cast("q")  # for each core, its user's pid, or 0 if idle
        self.user = os.getpid()
        self._owned = owned

    @contextmanager
    def take(self) -> Iterator[list[int]]:
        """Claim the owned cores and all idle ones while the block runs. Yield them, owned first."""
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
                if self.users[core] == self.user:  # Otherwise its owner has taken it back.
                    self.users[core] = 0
