"""Keeps a set of child processes alive, and leaves none behind."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from splitserve.cli.settings import to_environment, to_flags
from splitserve.config import RoleConfig
from splitserve.errors import StartupError
from splitserve.system.child_process import child_environment

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_STOP_SECONDS = 3.0
_FROZEN_SECONDS = 20.0
_STABLE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass
class Child:
    """A role's process, through its restarts."""

    role: str
    config: RoleConfig
    ports: set[int]  # it is ready once it listens on these
    first_start_flags: tuple[str, ...] = ()
    pause: float = 0.0  # before the next restart; it grows while the process keeps dying


class Process:
    def __init__(self, child: Child, *more_flags: str) -> None:
        self.child, self.started = child, time.monotonic()
        self._frozen_polls, self._killed_frozen = 0, False
        self._failures, theirs = os.pipe()
        # -P keeps the working directory's folders from shadowing packages. In its own session
        # the child misses the terminal's Ctrl-C, and is stopped in order instead.
        command = [sys.executable, "-P", "-m", "splitserve", child.role]
        self.popen = subprocess.Popen(
            [*command, *to_flags(child.config), *more_flags],
            stdin=subprocess.DEVNULL,
            env=child_environment(theirs) | to_environment(child.config),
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

    @property
    def frozen(self) -> bool:
        stopped = os.waitid(
            os.P_PID, self.popen.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        )
        return stopped is not None and stopped.si_code == os.CLD_STOPPED

    def kill_if_long_frozen(self) -> None:
        frozen = self.popen.poll() is None and self.frozen
        self._frozen_polls = self._frozen_polls + 1 if frozen else 0
        if self._frozen_polls * _POLL_SECONDS > _FROZEN_SECONDS:
            self._killed_frozen = True
            self.popen.kill()

    def cause_of_death(self) -> str:
        with open(self._failures, "rb") as pipe:
            reported = pipe.read().decode(errors="replace")
        code, name = self.popen.returncode, f"the {self.child.role} process {self.popen.pid}"
        if reported:
            return reported
        if self._killed_frozen:
            return f"{name} was killed after being frozen for {_FROZEN_SECONDS:g} s"
        if code == -9:
            return f"{name} was killed, perhaps for lack of memory"
        if code < 0:
            return f"{name} ended with signal {-code}"
        return f"{name} exited with code {code}"


def supervise(children: list[Child], on_ready: Callable[[], None]) -> None:
    """Run until signalled. A death is an error before all are ready, and then a restart."""
    running: list[Process] = []
    try:
        for child in children:
            running.append(Process(child, *child.first_start_flags))
        while not all(process.is_ready() for process in running):
            for process in _dead(running):
                raise StartupError(process.cause_of_death())
            time.sleep(_POLL_SECONDS)
        asked_to_drain: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: asked_to_drain.append(number))
        on_ready()
        _restart_until(asked_to_drain, running)
        # The gateway goes first: it needs its workers, and they are idle once it has gone.
        for gateway in [each for each in running if each.child.role == "gateway"]:
            _signal_and_wait(
                [gateway], signal.SIGTERM, gateway.child.config.drain_timeout + _STOP_SECONDS
            )
    finally:
        _stop(running)


def _restart_until(signals: list[int], running: list[Process]) -> None:
    due: list[tuple[float, Child]] = []
    while not signals:
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        for process in running:
            process.kill_if_long_frozen()
        for process in _dead(running):
            child = process.child
            if now - process.started > _STABLE_SECONDS:
                child.pause = 0
            logger.warning("%s; restarting it", process.cause_of_death())
            running.remove(process)
            due.append((now + child.pause, child))
            child.pause = min(2 * child.pause + 0.25, _LONGEST_PAUSE_SECONDS)
        running += [Process(child) for moment, child in due if moment <= now]
        due = [(moment, child) for moment, child in due if moment > now]


def _dead(running: list[Process]) -> list[Process]:
    return [process for process in running if process.popen.poll() is not None]


def _signal_and_wait(processes: list[Process], number: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.popen.send_signal(number)
    while time.monotonic() < deadline and any(
        p.popen.poll() is None and not p.frozen for p in processes
    ):
        time.sleep(_POLL_SECONDS / 5)


def _stop(running: list[Process]) -> None:
    try:
        _signal_and_wait(running, signal.SIGINT, _STOP_SECONDS)
    finally:
        for process in running:
            process.popen.kill()
            process.popen.wait()
