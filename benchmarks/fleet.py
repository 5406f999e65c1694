"""A fleet of real processes that can be hurt: on loopback, or each in its own network namespace."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"


class Member:
    """One role's process, through its restarts, at one address."""

    def __init__(self, role: str, host: str, port: int, wrapper: Sequence[str], log: Path) -> None:
        self.role, self.address, self.log = role, f"{host}:{port}", log
        self.cable = ""  # its port on the bridge, in a namespace
        self._command = [*wrapper, sys.executable, "-m", "splitserve", role]
        self._command += [f"--host={host}", f"--port={port}"]
        self.process: subprocess.Popen[bytes]

    def start(self, *flags: object) -> None:
        self._command += map(str, flags)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def stop(self, number: int = signal.SIGKILL) -> int:
        self.process.send_signal(number)
        return self.process.wait()


class Fleet(ExitStack):
    def __init__(self, folder: Path, *, namespaces: bool) -> None:
        """With `namespaces` this process leaves the machine's network, which stays untouched."""
        super().__init__()
        self._folder, self._namespaces = folder, namespaces
        self.members: list[Member] = []
        os.environ["SPLITSERVE_CLUSTER_TOKEN"] = os.urandom(16).hex()
        if namespaces:
            if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
                raise SystemExit(f"cannot make a namespace: {os.strerror(ctypes.get_errno())}")
            os.environ["UCX_TLS"] = "tcp"  # Or UCX would find that the machine is the same.
            _run(
                "ip link set lo up",
                "ip link add hub up type bridge",
                f"ip address add {_SUBNET}.1/24 dev hub",
            )

    def add(self, role: str) -> Member:
        number = len(self.members) + 2
        log = self._folder / f"{role}-{number}.log"
        if self._namespaces:
            member = Member(role, f"{_SUBNET}.{number}", 30000, self._new_namespace(number), log)
            member.cable = f"cable{number}"
        else:
            reserved = self.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            member = Member(role, *reserved.getsockname(), [], log)
        self.members.append(member)
        self.callback(lambda: hasattr(member, "process") and member.stop())
        return member

    def plug(self, member: Member, *, connected: bool) -> None:
        """Its packets vanish, and nothing tells either side."""
        _run(f"ip link set {member.cable} {'master hub' if connected else 'nomaster'}")

    def isolate_workers(self, *, isolated: bool) -> None:
        """The gateway still reaches each of them."""
        state = "on" if isolated else "off"
        for member in (each for each in self.members if each.role != "gateway"):
            _run(f"ip link set {member.cable} type bridge_slave isolated {state}")

    def _new_namespace(self, number: int) -> list[str]:
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout
        holder.stdout.readline()
        inside = f"nsenter --net --target {holder.pid}"
        _run(
            f"ip link add cable{number} type veth peer name eth0 netns {holder.pid}",
            f"ip link set cable{number} master hub up",
            f"{inside} ip address add {_SUBNET}.{number}/24 dev eth0",
            f"{inside} ip link set eth0 up",
            f"{inside} ip link set lo up",
        )
        return inside.split()


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
