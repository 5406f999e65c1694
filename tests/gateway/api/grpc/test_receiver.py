"""Which gRPC messages are refused while they arrive. The process's memory is simulated."""

import asyncio
from types import SimpleNamespace

import pytest

from splitserve.errors import OverloadedError
from splitserve.gateway.api.grpc.receiver import Receiver


class Call:
    """A call whose message comes when the test says so."""

    def __init__(self, receiver):
        self.message = asyncio.Future()
        self.received = asyncio.create_task(receiver.receive(self))

    async def read(self):
        return await self.message


def test_growth_refuses_slow_messages_but_not_the_oldest_or_a_quick_one():
    async def scenario():
        memory = SimpleNamespace(uncharged_bytes=lambda: 0)
        receiver = Receiver(memory)
        oldest, *others = (Call(receiver) for _ in range(100))
        await asyncio.sleep(0)
        memory.uncharged_bytes = lambda: 10**9
        quick = Call(receiver)
        quick.message.set_result(b"small")
        assert await quick.received == b"small"
        for call in others:
            with pytest.raises(OverloadedError, match="large messages"):
                await call.received
            assert not call.message.cancelled()  # gRPC would leak what it had taken in.
        oldest.message.set_result(b"large")
        assert await oldest.received == b"large"

    asyncio.run(scenario())


def test_right_after_a_large_message_a_little_growth_refuses_the_next():
    async def scenario():
        memory = SimpleNamespace(uncharged_bytes=lambda: 0)
        receiver = Receiver(memory)
        first, second = Call(receiver), Call(receiver)
        await asyncio.sleep(0)
        first.message.set_result(bytes(10**9))  # Its pages are never touched.
        memory.uncharged_bytes = lambda: 20 << 20
        with pytest.raises(OverloadedError):
            await second.received

    asyncio.run(scenario())
