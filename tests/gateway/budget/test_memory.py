"""How requests share the gateway's memory."""

import asyncio
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError, OverloadedError, SplitserveError
from splitserve.gateway import budget
from splitserve.gateway.budget import Account, Budget

MEGABYTE = 10**6


def test_a_refusal_says_whether_a_retry_can_help():
    shared = Budget(100 * MEGABYTE)
    with pytest.raises(InvalidRequestError, match=r"with its body.* 81.0 MB.*--request-memory"):
        Account(shared).charge(81 * MEGABYTE, "its body")
    first = Account(shared)
    first.charge(80 * MEGABYTE, "its body")
    with pytest.raises(OverloadedError, match="with its reply"):
        Account(shared).charge(17 * MEGABYTE, "its reply")
    first.close()
    Account(shared).charge(17 * MEGABYTE, "its reply")


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(5, 90)), max_size=200))
def test_large_requests_always_leave_room_for_a_small_one(charges):
    shared = Budget(100 * MEGABYTE)
    accounts = [Account(shared) for _ in range(41)]
    for index, megabytes in charges:
        with suppress(SplitserveError):
            accounts[index].charge(megabytes * MEGABYTE, "a part")
    assert shared.memory.used_bytes == sum(account.held_bytes for account in accounts)
    Account(shared).charge(MEGABYTE, "a small request")


def test_ever_smaller_requests_cannot_use_it_all():
    shared = Budget(100 * MEGABYTE)

    async def hoard():
        async with shared.serve_request():
            free_bytes = shared.memory.limit_bytes - shared.memory.used_bytes
            budget.charge(max(0, int(0.8 * free_bytes) - 10_000), "its unread reply")
            await asyncio.Future()

    async def scenario():
        hoarders = [asyncio.create_task(hoard()) for _ in range(6)]
        await asyncio.sleep(0)
        async with shared.serve_request():
            budget.charge(MEGABYTE // 2, "a small request")
        with pytest.raises(OverloadedError, match="held the most"):
            await hoarders[0]
        assert not hoarders[2].done()

    asyncio.run(scenario())
    assert shared.memory.used_bytes == 0


def test_all_is_given_back_once_however_a_request_ends():
    shared = Budget(100 * MEGABYTE)
    with ExitStack() as outlives_the_request:
        with pytest.raises(InvalidRequestError), shared.open_account() as account:
            budget.charge(MEGABYTE, "its tokens")
            outlives_the_request.enter_context(budget.holding(MEGABYTE, "its JSON"))
            budget.charge(100 * MEGABYTE, "its reply")
        account.charge(MEGABYTE, "work that has not seen its cancellation")
        account.refund(MEGABYTE)
    assert shared.memory.used_bytes == 0
