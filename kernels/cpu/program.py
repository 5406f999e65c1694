"""Runs one step of a recorded forward pass, by having the thread pool replay its tapes.

A pass has one tape of ops, or several if it calls back into Python to talk to other ranks. Each
tape is one job for the pool. Every thread has its own row of scratch memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from splitserve.kernels.batch import Batch
from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.bundles import Bundles
from splitserve.kernels.cpu.products.tile import pad_to_tiles
from splitserve.kernels.cpu.recording import Recording
from splitserve.kernels.cpu.storage import STAND_INS
from splitserve.kernels.cpu.tape import count_tasks, replay
from splitserve.kernels.cpu.thread_pool import CorePermit, ThreadPool, new_board


class CpuProgram:
    """The CPU's `Program`: a finished recording, and what is needed to replay it."""

    def __init__(
        self, recording: Recording, view_result: Callable[[Batch], Tensor], runner: "TapeRunner"
    ) -> None:
        self._recording = recording
        self._view_result = view_result
        self._runner = runner

    def __call__(self, batch: Batch, previous: Tensor | None = None) -> Tensor:
        self._recording.limits.check(batch)
        batch = batch.with_carried(previous)
        for tape, callback in self._recording.segments:
            if len(tape):
                self._runner.replay(tape, batch, num_plans=len(self._recording.plans))
            callback(batch)
        return self._view_result(batch)


class TapeRunner:
    """Replays the tapes of some recordings, all with one scratch memory and one compiled code."""

    def __init__(
        self, recordings: Sequence[Recording], *, threads: ThreadPool, arena: Arena
    ) -> None:
        self._threads = threads
        scratch_size = max(recording.scratch_size for recording in recordings)
        self._scratch = arena.zeros((threads.size, pad_to_tiles(scratch_size))).numpy()
        # numba compiles `replay` for the types of these empty arrays. They are sorted so that
        # equal sets of types share their compiled code.
        matrix_types = sorted({name for item in recordings for name in item.matrix_types})
        kv_type = next((item.kv_type for item in recordings if item.kv_type), "float16")
        self._matrix_types = tuple(np.empty(0, STAND_INS[name]) for name in matrix_types)
        self._kv_type: NDArray[Any] = np.empty(0, STAND_INS[kv_type])

    def replay(self, tape: NDArray[Any], batch: Batch, *, num_plans: int) -> None:
        """Run a tape on all the threads."""
        num_threads = self._threads.size
        bundles = Bundles.allocate(batch, num_plans)
        board = new_board(len(tape))
        count_tasks(board, tape, batch, bundles, num_threads)

        def job(thread_index: int, permit: CorePermit) -> None:
            scratch = self._scratch[thread_index]
            replay(board, permit, tape, batch, bundles, self._matrix_types, self._kv_type, scratch)

        self._threads.run(job, max_threads=num_threads)
