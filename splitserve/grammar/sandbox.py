"""Runs a function in a process of its own, under limits of time and memory.

A worker has threads, so it cannot fork safely. It forks one idle host before it has any, and the
host forks a child for each call. A child costs a few milliseconds, and imports nothing.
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
from typing import Generic, NoReturn, TypeVar

import psutil

from splitserve.errors import SplitserveError
from splitserve.system.host import die_with_parent

A = TypeVar("A")
R = TypeVar("R")


@dataclass(frozen=True)
class Allowance:
    cpu_seconds: int
    memory_bytes: int


class ExceededError(Exception):
    """The call ran out of time or memory, or crashed."""


class Sandbox(Generic[A, R]):
    def __init__(self, function: Callable[[A], R], allowance: Allowance) -> None:
        """A SplitserveError that the function raises reaches the caller."""
        self._control, theirs = socket.socketpair()
        if not os.fork():
            _exit_after(lambda: _host(theirs, function, allowance))
        theirs.close()
        self._control.setblocking(False)

    async def call(self, argument: A) -> R:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            writer.write(pickle.dumps(argument))
            outcome: R | SplitserveError = pickle.loads(await reader.read())
        except (EOFError, pickle.UnpicklingError, ConnectionError) as error:
            raise ExceededError from error
        finally:
            writer.close()
        if isinstance(outcome, SplitserveError):
            raise outcome
        return outcome

    async def watch(self) -> None:
        """Raises if the host is killed. Only a new worker can have another."""
        await asyncio.get_running_loop().sock_recv(self._control, 1)
        raise SplitserveError("the process that compiles grammars has died")


def _host(control: socket.socket, function: Callable[[A], R], allowance: Allowance) -> None:
    die_with_parent()
    os.closerange(3, control.fileno())
    for number in (signal.SIGINT, signal.SIGTERM):  # Terminals and systemd signal every process.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller, contextlib.suppress(OSError):
            if not os.fork():
                _exit_after(lambda: _answer(caller, function, allowance))


def _answer(caller: socket.socket, function: Callable[[A], R], allowance: Allowance) -> None:
    die_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A library's warnings quote the request.
    limits = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + allowance.memory_bytes,
        resource.RLIMIT_CPU: allowance.cpu_seconds,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(10 * allowance.cpu_seconds)  # for a call that blocks
    outcome: R | SplitserveError
    argument, flags = pickle.load(caller.makefile("rb")), fcntl.fcntl(caller, fcntl.F_GETFL)
    # If the caller hangs up, SIGIO ends this process, even in the middle of native code.
    fcntl.fcntl(caller, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETFL, flags | os.O_ASYNC)
    if select.select([caller], [], [], 0)[0]:
        return
    try:
        outcome = function(argument)
    except SplitserveError as error:
        outcome = error
    fcntl.fcntl(caller, fcntl.F_SETFL, flags)
    caller.sendall(pickle.dumps(outcome))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    finally:
        os._exit(0)
