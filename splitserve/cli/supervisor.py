"""Keeps a set of child processes alive, and leaves none behind."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from splitserve.cli.supervision import child_environment
from splitserve.errors import StartupError

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_STOP_SECONDS = 3.0
_STABLE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass
class Child:
    """A role's process, through its restarts."""

    role: str
    flags: list[str]
    ports: set[int]  # it is ready once it listens on these
    first_start_flags: tuple[str, ...] = ()
    pause: float = 0.0  # before the next restart; it grows while the process keeps dying


class _Process:
    def __init__(self, child: Child, *more_flags: str) -> None:
        self.child, self.started = child, time.monotonic()
        self._failures, theirs = os.pipe()
        # -P keeps the working directory's folders from shadowing packages. In its own session
        # the child misses the terminal's Ctrl-C, and is stopped in order instead.
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "splitserve", child.role, *child.flags, *more_flags],
            stdin=subprocess.DEVNULL,
            env=child_environment(theirs),
            pass_fds=[theirs],
            start_new_session=True,
        )
        os.close(theirs)

    def is_ready(self) -> bool:
        """Asks about this very process, since another server could answer on the same port."""
        try:
            sockets = psutil.Process(self.popen.pid).net_connections("tcp")
        except psutil.Error:
            return False
        listening = {
            each.laddr[1] for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr
        }
        return self.child.ports <= listening

    def cause_of_death(self) -> str:
        with open(self._failures, "rb") as pipe:
            reported = pipe.read().decode(errors="replace")
        code, name = self.popen.returncode, f"the {self.child.role} process {self.popen.pid}"
        if reported:
            return reported
        if code == -9:
            return f"{name} was killed, perhaps for lack of memory"
        return (
            f"{name} ended with signal {-code}" if code < 0 else f"{name} exited with code {code}"
        )


def supervise(children: list[Child], on_ready: Callable[[], None]) -> None:
    """Run until interrupted. A death is an error before all are ready, and then a restart."""
    running: list[_Process] = []
    try:
        for child in children:
            running.append(_Process(child, *child.first_start_flags))
        while not all(process.is_ready() for process in running):
            for process in _dead(running):
                raise StartupError(process.cause_of_death())
            time.sleep(_POLL_SECONDS)
        on_ready()
        _restart_forever(running)
    finally:
        _stop(running)


def _restart_forever(running: list[_Process]) -> None:
    due: list[tuple[float, Child]] = []
    while True:
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        for process in _dead(running):
            child = process.child
            if now - process.started > _STABLE_SECONDS:
                child.pause = 0
            logger.warning("%s; restarting it", process.cause_of_death())
            running.remove(process)
            due.append((now + child.pause, child))
            child.pause = min(2 * child.pause + 0.25, _LONGEST_PAUSE_SECONDS)
        running += [_Process(child) for moment, child in due if moment <= now]
        due = [(moment, child) for moment, child in due if moment > now]


def _dead(running: list[_Process]) -> list[_Process]:
    return [process for process in running if process.popen.poll() is not None]


def _stop(running: list[_Process]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        for process in running:
            process.popen.terminate()
        while len(_dead(running)) < len(running) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
    finally:
        for process in running:
            process.popen.kill()
            process.popen.wait()
