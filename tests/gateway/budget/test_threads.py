"""How requests share the gateway's threads and its event loop."""

import asyncio
import threading
import time

import pytest

from splitserve.errors import OverloadedError
from splitserve.gateway import budget
from splitserve.gateway.budget import Budget
from splitserve.gateway.budget.lanes import Lane
from tests.support.servers import until

MEGABYTE = 10**6


@pytest.fixture
def shared(monkeypatch):
    """A budget with one turn in the slow lane, and two in the fast one."""
    monkeypatch.setattr("splitserve.gateway.budget.account.core_count", lambda: 2)
    return Budget(1000 * MEGABYTE)


class Endless:
    """Work that never ends by itself, and counts the threads that are in it."""

    def __init__(self):
        self.threads = set()

    def __call__(self):
        self.threads.add(threading.get_ident())
        try:
            while True:
                budget.checkpoint()
        finally:
            self.threads.remove(threading.get_ident())


async def request(shared, work, num_bytes=0):
    with shared.open_account() as account:
        account.expect_work_on(num_bytes)
        return await budget.run_in_thread(work)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def test_a_lane_serves_the_earliest_due_and_skips_those_that_left():
    lane = Lane(1)
    running = lane.request(due_at=9)
    late, left, early = (lane.request(due_at) for due_at in (3, 1, 2))
    lane.end(left)
    running = lane.swap(due_at=0)
    assert running.done()
    lane.end(running)
    assert (early.done(), late.done()) == (True, False)
    lane.end(early)
    assert late.done()


@pytest.mark.parametrize("num_bytes", [0, MEGABYTE], ids=["looks small", "looks large"])
def test_endless_work_delays_no_other_and_ends_with_its_request(shared, num_bytes):
    async def scenario():
        endless = Endless()
        hogs = [asyncio.create_task(request(shared, endless, num_bytes)) for _ in range(6)]
        await until(lambda: endless.threads)
        async with asyncio.timeout(60):
            assert await request(shared, lambda: "small") == "small"
            assert await request(shared, lambda: "medium", MEGABYTE // 10) == "medium"
        await cancel(hogs)
        await until(lambda: not endless.threads)
        # Every turn has come back.
        await until(lambda: (shared.slow_lane._num_free, shared.fast_lane._num_free) == (1, 2))

    asyncio.run(scenario())
    assert not shared.num_jobs


def test_large_requests_of_one_size_are_served_in_order_and_not_side_by_side(shared):
    steps = []

    def work(name):
        for _ in range(3):
            steps.append(name)
            time.sleep(0.006)  # This outlasts a turn, and uses no CPU time.
            budget.checkpoint()

    async def scenario():
        await asyncio.gather(*(request(shared, lambda n=n: work(n), MEGABYTE) for n in "abc"))

    asyncio.run(scenario())
    assert "".join(steps) == "aaabbbccc"


def test_a_long_backlog_refuses_large_requests_but_not_small_ones(shared):
    async def scenario():
        endless = Endless()
        hogs = [asyncio.create_task(request(shared, endless, MEGABYTE)) for _ in range(40)]
        await until(lambda: endless.threads)
        refused = [hog.exception() for hog in hogs if hog.done()]
        assert 20 < len(refused) < 30
        assert all(isinstance(error, OverloadedError) for error in refused)
        assert await request(shared, lambda: "small", 1000) == "small"
        await cancel(hogs)

    asyncio.run(scenario())


def test_a_request_counts_once_in_the_backlog_however_many_jobs_it_has(shared):
    async def scenario():
        with shared.open_account() as account:
            account.expect_work_on(MEGABYTE)
            jobs = [asyncio.create_task(budget.run_in_thread(Endless())) for _ in range(32)]
            await asyncio.sleep(0)
            assert await request(shared, lambda: "medium", MEGABYTE // 10) == "medium"
            await cancel(jobs)

    asyncio.run(scenario())


def test_one_task_that_overran_its_slice_goes_on_in_each_pass_of_the_loop(shared):
    async def overrun(resumed):
        with shared.open_account():
            time_slice = budget.TimeSlice()
            time.sleep(0.003)
            await time_slice.yield_if_over()
            resumed.append(None)

    async def scenario():
        resumed = []
        tasks = [asyncio.create_task(overrun(resumed)) for _ in range(10)]
        while not all(task.done() for task in tasks):
            before = len(resumed)
            await asyncio.sleep(0)
            assert len(resumed) - before <= 1

    asyncio.run(scenario())
