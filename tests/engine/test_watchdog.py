import asyncio
import threading

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.loading import load_model
from splitserve.engine.policy import arrival_order
from splitserve.worker.status import Status


def test_a_stuck_engine_is_reported_and_then_ends_its_process(tiny, monkeypatch):
    model, exits = load_model(WorkerConfig(str(tiny), watchdog_timeout=0.2)), []
    engine = model.engine(decode_policy(model.config, arrival_order))
    status, go_on = Status("decode", model.config, {}, engine, None), threading.Event()
    monkeypatch.setattr("splitserve.worker.status._TICK_SECONDS", 0.02)
    monkeypatch.setattr("splitserve.worker.status.os._exit", exits.append)

    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.005)

    async def scenario():
        tasks = [asyncio.create_task(each) for each in (engine.run(), status.guard_engine())]
        await asyncio.sleep(0.5)
        assert not status.stuck  # An idle engine is alive.
        engine.post(go_on.wait, 30)
        await until(lambda: status.stuck)
        assert not exits
        await until(lambda: exits)
        go_on.set()
        await until(lambda: not status.stuck)
        for task in tasks:
            task.cancel()

    asyncio.run(scenario())
