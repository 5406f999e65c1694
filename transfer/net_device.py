"""Which network devices NIXL may use. It has no authentication, so it never gets them all."""

import os
from pathlib import Path

import psutil

from splitserve.errors import StartupError
from splitserve.rpc import network


def choose(host: str, asked: str | None) -> str:
    """The flag, or else UCX's own variable, or else the interface that the worker listens on."""
    if chosen := asked or os.environ.get("UCX_NET_DEVICES"):
        known = [*psutil.net_if_addrs(), "all"]
        # An RDMA device is named with its port, as in mlx5_0:1.
        for name in chosen.split(","):
            if ":" not in name and name not in known:
                raise StartupError(f"--transfer-interface {name}: this machine has no such one")
        return chosen
    if network.is_loopback(host):
        return "lo"
    if found := _default_route() if host in ("0.0.0.0", "::") else network.interface_of(host):
        return found
    raise StartupError(f"no one interface has the address {host}: give --transfer-interface")


def _default_route() -> str | None:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)
