"""From the names that a gateway was given to the addresses of its workers."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

from splitserve.rpc import network

logger = logging.getLogger(__name__)


class Name:
    """HOST:PORT, where the host is an address, or a name for any number of them."""

    def __init__(self, role: str, given: str) -> None:
        self.role, self.given = role, given
        self.addresses: set[str] = set()
        self.tried = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)  # A slow resolver must not hold up tokenizing.
        self._problem = ""

    async def resolve(self) -> None:
        """While the name has no answer, the last one stands."""
        host, port = network.parse_address(self.given)
        question = host, port, 0, socket.SOCK_STREAM
        try:
            found = await asyncio.wrap_future(self._thread.submit(socket.getaddrinfo, *question))
        except (OSError, UnicodeError) as error:
            if self._problem != str(error):
                logger.warning("the name %s has no address: %s", host, error)
            self._problem = str(error)
            if getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA):
                self.addresses = set()
            return
        # One family only, or a worker that has both would count twice.
        family = min(each[0] for each in found)
        hosts = (str(each[4][0]) for each in found if each[0] == family)
        self.addresses, self._problem = {network.address(h, port) for h in hosts}, ""
