"""The four commands that run a server's roles, and so share most of their flags."""

from typing import NamedTuple


class ServerCommand(NamedTuple):
    """A command and the roles that it runs, which decide the flags that it takes."""

    name: str
    runs_gateway: bool
    runs_workers: bool
    default_port: int


SERVE = ServerCommand("serve", runs_gateway=True, runs_workers=True, default_port=30000)
GATEWAY = ServerCommand("gateway", runs_gateway=True, runs_workers=False, default_port=30000)
PREFILL = ServerCommand("prefill", runs_gateway=False, runs_workers=True, default_port=30010)
DECODE = ServerCommand("decode", runs_gateway=False, runs_workers=True, default_port=30020)
