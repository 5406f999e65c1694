"""Resolves the worker names that a gateway was given to the addresses of its workers."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

from splitserve.rpc import network

logger = logging.getLogger(__name__)
_NO_SUCH_HOST = socket.EAI_NONAME, socket.EAI_NODATA


class WorkerName:
    """One HOST:PORT from a gateway's lists of workers, and the addresses behind it.

    The host is an IP address, or a DNS name for any number of workers.
    """

    def __init__(self, role: str, name: str) -> None:
        self.role = role  # that its workers must start in, or "" for either
        self.addresses: set[str] = set()
        self.tried = asyncio.Event()  # The fleet sets this after the first lookup.
        self._name = name
        # With a thread of its own, a slow resolver holds up neither tokenizing nor other names.
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._last_warning = ""

    async def resolve(self) -> None:
        """Look the host up, and update `addresses`.

        If the host does not exist, they are cleared. After any other failure they stay as they are.
        """
        host, port = network.parse_address(self._name)
        lookup = self._executor.submit(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        try:
            records = await asyncio.wrap_future(lookup)
        except (OSError, UnicodeError) as error:
            if self._last_warning != str(error):
                logger.warning("the name %s has no address: %s", host, error)
            self._last_warning = str(error)
            if isinstance(error, OSError) and error.errno in _NO_SUCH_HOST:
                self.addresses = set()
            return
        # Use one family only, or a worker with both IPv4 and IPv6 would count twice.
        chosen_family = min(family for family, *_ in records)
        self.addresses = {
            network.address(str(socket_address[0]), port)
            for family, *_, socket_address in records
            if family == chosen_family
        }
        self._last_warning = ""
