"""Addresses, ports and gRPC settings that every role shares."""

import errno
import ipaddress
import socket
from collections.abc import Sequence

import grpc
import psutil

from splitserve.errors import StartupError

_MAX_PORT = 65535
MAX_REQUEST_BYTES = 64 << 20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # A long prompt's scores come in one message.
    ("grpc.enable_http_proxy", 0),
    # gRPC's own backoff grows to two minutes, and a restarted worker would sit unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def address(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str) -> tuple[str, int]:
    """Split HOST:PORT, where an IPv6 host may be in brackets. Raise ValueError for other text."""
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def address_toward(host: str) -> str | None:
    """Return this machine's IP address on the route to a host, or None if there is no route."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Connecting a UDP socket picks a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interface_of(host: str) -> str | None:
    """Return the name of the network interface that has one of a host's addresses, if any."""
    host_ips = {socket_address[0] for *_, socket_address in socket.getaddrinfo(host, None)}
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address in host_ips for entry in entries):
            return interface
    return None


def reachable(host: str) -> str:
    """Return the address at which a local client finds a server that is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_loopback(host: str) -> bool:
    """Return whether a host is a loopback address or "localhost". No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Return a TCP socket that is bound to a port. If it is busy, the error suggests `flag`.

    `flag` is the command-line flag that sets the port. Until the socket listens it only reserves
    the port, and a server can still bind it. As in gRPC, the host "::" is every address of both IP
    families, or of IPv4 on a machine without IPv6.
    """
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if host == "::":
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} on {host} is busy: choose another with {flag}"
            ) from error
        raise StartupError(f"cannot listen on {address(host, port)}: {error.strerror}") from error
    return bound


def grpc_server(
    host: str,
    port: int,
    flag: str,
    guard: grpc.aio.ServerInterceptor,
    tls: grpc.ServerCredentials | None,
    more_options: Sequence[tuple[str, int]] = (),
) -> tuple[grpc.aio.Server, int]:
    """Return a gRPC server that has not been started, and its port. Port 0 picks a free one.

    `guard` sees every call first. `flag` is the command-line flag that sets the port, for the error
    if the port cannot be bound.
    """
    options = [
        # With gRPC's default, a second server on a busy port would silently take half its traffic.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        *more_options,
    ]
    server = grpc.aio.server(interceptors=[guard], options=options)
    with bind(host, port, flag) as reservation:
        port = reservation.getsockname()[1]
        try:
            if tls:
                server.add_secure_port(address(host, port), tls)
            else:
                server.add_insecure_port(address(host, port))
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address(host, port)}: see {flag}") from error
    return server, port
