"""Runs a function in a process of its own, under limits of time and memory.

A worker has threads, so it cannot fork safely. It therefore forks one idle fork server before it
has any, and that server forks a child for each call. A child costs a few milliseconds, and imports
nothing. The argument and the result are pickled over a socket pair that belongs to the call.
"""

import asyncio
import contextlib
import fcntl
import os
import pickle
import resource
import select
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NoReturn, TypeVar

import psutil

from splitserve.errors import SplitserveError
from splitserve.system.host import die_with_parent

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_STDERR = 2
# A blocked call uses no CPU time, so it also has a wall-clock limit, this many times as long.
_WALL_SECONDS_PER_CPU_SECOND = 10


@dataclass(frozen=True)
class ResourceLimits:
    """What one call may use."""

    cpu_seconds: float
    memory_bytes: int  # beyond the address space that its process starts with


class LimitExceededError(Exception):
    """The call ran out of time or memory, or crashed."""


class Sandbox(Generic[Argument, Result]):
    """A function, each call of which runs in a new process that is free to hang or crash."""

    def __init__(self, function: Callable[[Argument], Result]) -> None:
        """Start the fork server."""
        self._control, server_end = socket.socketpair()
        if os.fork() == 0:
            _run_and_exit(partial(_run_fork_server, server_end, function))
        server_end.close()
        self._control.setblocking(False)

    async def call(self, argument: Argument, limits: ResourceLimits) -> Result:
        """Run the function. Cancelling this coroutine kills the process that runs it.

        A SplitserveError that the function raises is raised here. Any other failure becomes a
        LimitExceededError.
        """
        caller_end, child_end = socket.socketpair()
        with child_end:
            socket.send_fds(self._control, [b"."], [child_end.fileno()])
        reader, writer = await asyncio.open_connection(sock=caller_end)
        try:
            writer.write(pickle.dumps(limits) + pickle.dumps(argument))
            outcome: Result | SplitserveError = pickle.loads(await reader.read())
        except (EOFError, pickle.UnpicklingError, ConnectionError) as error:
            raise LimitExceededError from error
        finally:
            writer.close()
        if isinstance(outcome, SplitserveError):
            raise outcome
        return outcome

    async def watch(self) -> None:
        """Wait until the fork server dies, and then raise.

        The worker has threads by then, so it cannot fork another server and must be restarted.
        """
        await asyncio.get_running_loop().sock_recv(self._control, 1)
        raise SplitserveError("the process that compiles grammars has died")


def _run_fork_server(control: socket.socket, function: Callable[[Argument], Result]) -> None:
    """Fork a child for each socket that arrives on `control`, until the worker closes it."""
    die_with_parent()
    os.closerange(_STDERR + 1, control.fileno())
    # Terminals and systemd signal every process, and this one is needed while the worker drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as caller, contextlib.suppress(OSError):
            if os.fork() == 0:
                _run_and_exit(partial(_serve_call, caller, function))


def _serve_call(caller: socket.socket, function: Callable[[Argument], Result]) -> None:
    """Read the limits and the argument, run the function, and send back its result or error."""
    die_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)  # A library's warnings quote the request.
    stream = caller.makefile("rb")
    _apply_limits(pickle.load(stream))
    argument = pickle.load(stream)

    # If the caller hangs up, SIGIO ends this process, even in the middle of native code.
    usual_flags = fcntl.fcntl(caller, fcntl.F_GETFL)
    fcntl.fcntl(caller, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETFL, usual_flags | os.O_ASYNC)
    already_hung_up, _, _ = select.select([caller], [], [], 0)
    if already_hung_up:
        return
    outcome: Result | SplitserveError
    try:
        outcome = function(argument)
    except SplitserveError as error:
        outcome = error
    fcntl.fcntl(caller, fcntl.F_SETFL, usual_flags)
    caller.sendall(pickle.dumps(outcome))


def _apply_limits(limits: ResourceLimits) -> None:
    rlimits = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + limits.memory_bytes,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in rlimits.items():
        resource.setrlimit(kind, (limit, limit))
    # Either timer's signal ends the process.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, _WALL_SECONDS_PER_CPU_SECOND * limits.cpu_seconds)


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Run a forked process's work, and never return into the code of its parent."""
    try:
        work()
    finally:
        os._exit(0)
