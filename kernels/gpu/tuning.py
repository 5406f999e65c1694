"""Chooses among ways to launch a kernel by timing them on the device, and remembers the choice."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import triton

from splitserve.kernels.gpu.device import Device
from splitserve.version import VERSION

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Tuner:
    """Times candidates on `device`, and keeps each winner in a file of `folder`.

    Without a folder, nothing is timed, and the first candidate always wins.
    """

    def __init__(self, device: Device, folder: Path | None) -> None:
        self._device = device
        self._folder = folder

    def choose(self, problem: str, candidates: Sequence[T], run: Callable[[T], object]) -> T:
        """Return the candidate that solves a problem soonest. Its kernels are then compiled.

        `problem` describes all that its time depends on, and `run` solves it with a candidate.
        """
        if self._folder is None:
            return candidates[0]
        key = f"{self._device.name} {triton.__version__} {VERSION} {problem} {candidates}"
        file = self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]
        if (winner := _read_choice(file, candidates)) is not None:
            run(winner)
            return winner
        milliseconds = [self._time(partial(run, candidate)) for candidate in candidates]
        winner = candidates[milliseconds.index(min(milliseconds))]
        logger.debug("%s takes %.3f ms with %s", problem, min(milliseconds), winner)
        with contextlib.suppress(OSError):  # The next start will then time them again.
            self._folder.mkdir(parents=True, exist_ok=True)
            file.write_text(repr(winner))
        return winner

    def _time(self, work: Callable[[], object]) -> float:
        try:
            return self._device.milliseconds(work)
        except triton.OutOfResources:  # Its tile is too large for this GPU's shared memory.
            return float("inf")


def _read_choice(file: Path, candidates: Sequence[T]) -> T | None:
    """Return the candidate that a file names. A missing or damaged file names none."""
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return None
    return next((candidate for candidate in candidates if repr(candidate) == text), None)
