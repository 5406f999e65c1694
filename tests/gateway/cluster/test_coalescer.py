"""Tokens are bunched only while the gateway is busy, and none is left behind."""

import asyncio
from types import SimpleNamespace

from splitserve.gateway.cluster import coalescer


def test_only_a_busy_gateway_bunches_and_it_recovers(monkeypatch):
    clock = SimpleNamespace(now=1.0, worked=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.worked)
    monkeypatch.setattr(coalescer, "time", fake)

    async def scenario():
        deliveries = []
        own = coalescer.TokenCoalescer(lambda: deliveries.append(clock.now))

        def delivered_at_once(asks, apart, busy):
            deliveries.clear()
            for _ in range(asks):
                clock.now, clock.worked = clock.now + apart, clock.worked + apart * busy
                own.ask()
            return len(deliveries)

        assert delivered_at_once(200, 0.001, busy=0.6) == 200
        assert (at_once := delivered_at_once(200, 0.001, busy=1.0)) < 100
        await asyncio.sleep(0.05)
        assert deliveries[at_once:] == [clock.now]
        assert delivered_at_once(1, 5, busy=0) == 1
        assert delivered_at_once(200, 0.001, busy=0.6) == 200

    asyncio.run(scenario())
