"""Tokens are delivered in batches only while the gateway is busy, and none is left behind."""

import asyncio
from types import SimpleNamespace

from splitserve.gateway.cluster import coalescer


def test_only_a_busy_gateway_batches_and_it_recovers(monkeypatch):
    clock = SimpleNamespace(now=1.0, cpu_time=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu_time)
    monkeypatch.setattr(coalescer, "time", fake)

    async def scenario():
        deliveries = []
        batcher = coalescer.TokenCoalescer(lambda: deliveries.append(clock.now))

        def delivered_at_once(num_steps, step_seconds, utilization):
            deliveries.clear()
            for _ in range(num_steps):
                clock.now += step_seconds
                clock.cpu_time += step_seconds * utilization
                batcher.schedule_delivery()
            return len(deliveries)

        assert delivered_at_once(200, 0.001, utilization=0.6) == 200
        num_at_once = delivered_at_once(200, 0.001, utilization=1.0)
        assert num_at_once < 100
        await asyncio.sleep(0.05)
        assert deliveries[num_at_once:] == [clock.now]
        assert delivered_at_once(1, 5, utilization=0) == 1
        assert delivered_at_once(200, 0.001, utilization=0.6) == 200

    asyncio.run(scenario())
