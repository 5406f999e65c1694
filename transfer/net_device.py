"""Chooses the network devices that pages move over.

NIXL has no authentication, so by default it gets one interface, and never all of them.
"""

import os
import socket
from pathlib import Path

import psutil

from splitserve.errors import StartupError
from splitserve.rpc import network


def choose(host: str, requested: str | None) -> str:
    """Return the value for UCX_NET_DEVICES.

    It is `requested`, which is --transfer-interface, if that is given. Otherwise it is the
    variable's present value, or else the interface of `host`, the address that the worker listens
    on.
    """
    if devices := requested or os.environ.get("UCX_NET_DEVICES"):
        _check_devices(devices)
        return devices
    return _interface_of(host)


def ip_address(devices: str, host: str) -> str | None:
    """Return the address at which to serve pages over TCP, or None if no device has one.

    `devices` is a result of `choose`. Of their addresses `host` comes first, and then IPv4.
    """
    names = devices.split(",")
    if "all" in names:
        names = [network.interface_of(host) or _default_route_interface() or "lo"]
    entries_by_name = psutil.net_if_addrs()
    addresses = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in names
        for entry in entries_by_name.get(name, [])
        # An address with a "%" is link-local, and means nothing on another machine.
        if entry.family == family and "%" not in entry.address
    ]
    return host if host in addresses else next(iter(addresses), None)


def _interface_of(host: str) -> str:
    if network.is_loopback(host):
        return "lo"
    listens_everywhere = host in ("0.0.0.0", "::")
    interface = _default_route_interface() if listens_everywhere else network.interface_of(host)
    if not interface:
        raise StartupError(f"no one interface has the address {host}: give --transfer-interface")
    return interface


def _check_devices(devices: str) -> None:
    known = [*psutil.net_if_addrs(), "all"]
    for name in devices.split(","):
        is_rdma = ":" in name  # An RDMA device is named with its port, as in mlx5_0:1.
        if not is_rdma and name not in known:
            raise StartupError(f"--transfer-interface {name}: this machine has no such one")


def _default_route_interface() -> str | None:
    routes = Path("/proc/net/route").read_text().splitlines()[1:]  # The first line is a heading.
    for route in routes:
        interface, destination, *_ = route.split()
        if destination == "00000000":
            return interface
    return None
