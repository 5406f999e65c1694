import asyncio

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.loading import load_model
from splitserve.engine.policy import arrival_order
from splitserve.errors import SplitserveError
from splitserve.request import Request
from tests.support.kernels import GREEDY


def test_a_step_that_fails_ends_its_requests_and_the_next_is_served(tiny):
    model = load_model(WorkerConfig(str(tiny), max_running_requests=1))
    engine = model.engine(decode_policy(model.config, arrival_order))

    def fail_once(slices):
        del model.runner.launch
        raise RuntimeError("injected")

    async def scenario():
        events = asyncio.Queue()
        for _ in range(2):
            engine.submit(Request((1, 2, 3), b"", GREEDY), events.put_nowait)
        model.runner.launch = fail_once
        running = asyncio.create_task(engine.run())
        try:
            return [await asyncio.wait_for(events.get(), 30) for _ in range(2)]
        finally:
            running.cancel()

    failure, token = asyncio.run(scenario())
    assert isinstance(failure, SplitserveError)
    assert "injected" in str(failure)
    assert token.finish == "length"
