"""A fault in a step or in a grammar ends only the requests that it touches."""

import asyncio
import time

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.errors import SplitserveError
from splitserve.request import Request
from tests.support.kernels import GREEDY


def test_a_step_that_fails_ends_its_requests_and_the_next_is_served(tiny):
    model = load_model(WorkerConfig(str(tiny), max_running_requests=1))
    engine = model.create_engine(decode_policy(model.config, arrival_order))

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


def test_a_listener_that_raises_costs_no_other_request_its_token(tiny):
    model = load_model(WorkerConfig(str(tiny)))
    engine = model.create_engine(decode_policy(model.config, arrival_order))

    async def scenario():
        events = asyncio.Queue()
        for listener in (lambda event: 1 / 0, events.put_nowait):
            engine.submit(Request((1, 2, 3), b"", GREEDY), listener)
        running = asyncio.create_task(engine.run())
        try:
            return await asyncio.wait_for(events.get(), 30)
        finally:
            running.cancel()

    assert asyncio.run(scenario()).finish == "length"


class Matcher:
    """A grammar that calls `fault`, and then allows every token."""

    def __init__(self, fault):
        self._fault = fault

    def write_mask(self, words):
        self._fault()
        words.fill(-1)
        return False


def spin():
    """Use more CPU time than a request's masks may take."""
    start_time = time.thread_time()
    while time.thread_time() - start_time < 1.1:
        pass


def test_a_grammar_that_breaks_or_crawls_fails_only_its_own_row(tiny):
    request = Request((1, 2), b"", GREEDY)
    processors = [
        LogitsProcessor(request, Matcher(fault)) for fault in (lambda: 1 / 0, spin, lambda: None)
    ]
    slices = [
        Slice(
            tokens=[1, 2],
            start=0,
            page_table=[page],
            sampling_params=GREEDY,
            logits_processor=processor,
        )
        for page, processor in enumerate([*processors, None])
    ]
    broken, slow, masked, plain = load_model(WorkerConfig(str(tiny))).runner.launch(slices).wait()
    assert "division by zero" in str(broken)
    assert "too ambiguous" in str(slow)
    assert masked == plain
