"""A fleet of real processes for `benchmarks.chaos` to inject faults into. It measures nothing.

The processes run on loopback, or each in a network namespace of its own. Namespaces are joined by
virtual cables to one bridge, so that the network between them can be partitioned.
"""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
_FIRST_MEMBER_NUMBER = 2  # The bridge has the address that ends in 1.
_PORT_IN_NAMESPACE = 30000


class Member:
    """One role's process, which keeps its address and its log through restarts.

    `wrapper` is the start of its command line, which runs it in its namespace.
    """

    def __init__(self, role: str, host: str, port: int, wrapper: Sequence[str], log: Path) -> None:
        self.role = role
        self.address = f"{host}:{port}"
        self.name = log.stem
        self.log = log
        self.cable = ""  # its network interface on the bridge, if it is in a namespace
        self._command = [*wrapper, sys.executable, "-m", "splitserve", role]
        self._command += [f"--host={host}", f"--port={port}"]
        self.process: subprocess.Popen[bytes]
        self.is_up = False  # Whoever watches the fleet sets this, once the process answers.
        self.is_stopping = False  # from `stop` until the next `start`
        self.num_stops = 0

    def start(self, *flags: object) -> None:
        """Start the process, with these flags and those of every earlier start."""
        self._command += map(str, flags)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        self.is_stopping = False

    def stop(self, signal_number: int) -> None:
        """Send a signal that ends the process."""
        self.is_up = False
        self.is_stopping = True
        self.num_stops += 1
        self.process.send_signal(signal_number)

    def kill_if_started(self) -> None:
        if hasattr(self, "process"):
            self.process.kill()
            self.process.wait()


class Fleet(ExitStack):
    """The members and their network. Leaving the context kills every member.

    With `namespaces`, this process also leaves the machine's network, which stays untouched.
    """

    def __init__(self, log_folder: Path, *, namespaces: bool) -> None:
        super().__init__()
        self.namespaces = namespaces
        self.members: list[Member] = []
        self._log_folder = log_folder
        os.environ["SPLITSERVE_CLUSTER_TOKEN"] = os.urandom(16).hex()
        if namespaces:
            if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
                raise SystemExit(f"cannot make a namespace: {os.strerror(ctypes.get_errno())}")
            # Otherwise UCX would find that the machine is the same, and bypass the network.
            os.environ["UCX_TLS"] = "tcp"
            _run(
                "ip link set lo up",
                "ip link add hub up type bridge",
                f"ip address add {_SUBNET}.1/24 dev hub",
            )

    @property
    def workers(self) -> list[Member]:
        return [member for member in self.members if member.role != "gateway"]

    @property
    def gateways(self) -> list[Member]:
        return [member for member in self.members if member.role == "gateway"]

    def add(self, role: str) -> Member:
        """Give a new member an address, without starting it."""
        number = _FIRST_MEMBER_NUMBER + len(self.members)
        log = self._log_folder / f"{role}-{number}.log"
        if self.namespaces:
            wrapper = self._new_namespace(number)
            host = f"{_SUBNET}.{number}"
            member = Member(role, host=host, port=_PORT_IN_NAMESPACE, wrapper=wrapper, log=log)
            member.cable = f"cable{number}"
        else:
            # A bound socket keeps the port from other programs while the member restarts.
            reserved = self.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            host, port = reserved.getsockname()
            member = Member(role, host=host, port=port, wrapper=[], log=log)
        self.members.append(member)
        self.callback(member.kill_if_started)
        return member

    def plug(self, member: Member, *, connected: bool) -> None:
        """Plug a member's cable in, or pull it. Packets then vanish, and neither side is told."""
        setting = "master hub" if connected else "nomaster"
        _run(f"ip link set {member.cable} {setting}")

    def isolate_workers(self, *, isolated: bool) -> None:
        """Cut the workers off from each other, or join them again. The gateway reaches them all."""
        state = "on" if isolated else "off"
        for worker in self.workers:
            _run(f"ip link set {worker.cable} type bridge_slave isolated {state}")

    def _new_namespace(self, number: int) -> list[str]:
        """Make a namespace with a cable to the bridge, and return the command that enters it."""
        # The holder prints a line once it is inside, and stays there until its input closes.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout
        holder.stdout.readline()
        enter = f"nsenter --net --target {holder.pid}"
        _run(
            f"ip link add cable{number} type veth peer name eth0 netns {holder.pid}",
            f"ip link set cable{number} master hub up",
            f"{enter} ip address add {_SUBNET}.{number}/24 dev eth0",
            f"{enter} ip link set eth0 up",
            f"{enter} ip link set lo up",
        )
        return enter.split()


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
