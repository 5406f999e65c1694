from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.page_hash import hash_pages
from splitserve.gateway.cluster.router import Placement, Router

WORKERS = ["a", "b"]
PAGE = 16


def chain(*pages):
    return hash_pages(b"", pages, 1)


def new_router():
    router = Router()
    for address in WORKERS:
        router.reset(address, "decode")
    return router


def route(prompts):
    """Where each goes, while all are still running."""
    router, chosen = new_router(), []
    for prompt in prompts:
        (place,) = router.rank(WORKERS, chain(*prompt), PAGE)
        router.book(place, chain(*prompt), PAGE, 1)
        chosen.append(place.address)
    return chosen


def test_questions_on_one_document_follow_it():
    assert route([[*range(60), question] for question in range(6)]) == ["a"] * 6


def test_unrelated_prompts_are_spread():
    assert route([[first] * 10 for first in range(4)]) == ["a", "b", "a", "b"]


def test_load_outweighs_a_short_shared_prefix():
    assert route([[0, 0, *[own] * 10] for own in range(1, 9)]).count("b") == 4


def test_the_load_from_other_gateways_counts():
    router = new_router()
    router.update("a", chain(1, 2), [], sequences=0, backlog_tokens=0)
    assert router.rank(WORKERS, chain(1, 2, 3), PAGE) == [Placement("a", 2)]
    router.update("a", [], [], sequences=5, backlog_tokens=0)
    assert router.rank(WORKERS, chain(1, 2, 3), PAGE) == [Placement("b", 0)]


def test_a_credit_lasts_until_the_worker_could_have_confirmed_it():
    router, names = new_router(), chain(1, 2, 3)
    router.book(Placement("b", 0), names, PAGE, 1).close()
    router.update("b", names[:1], [], 0, 0)
    assert router.rank(["b"], names, PAGE) == [Placement("b", 3)]
    assert router.holder(WORKERS, names, beyond=1) is None
    router.update("b", [], [], 0, 0)
    assert router.rank(["b"], names, PAGE) == [Placement("b", 1)]
    assert router.holder(WORKERS, names, beyond=0) == Placement("b", 1)


def test_a_booking_on_a_lost_worker_does_not_count_for_its_successor():
    router = new_router()
    booking = router.book(Placement("b", 0), chain(1), PAGE, 9)
    router.forget("b")
    for address in "cdefghijkl":  # The first takes its place, and the others outgrow the table.
        router.reset(address, "decode")
    router.book(Placement("c", 0), [], PAGE, 1)
    booking.close()
    assert router.rank(["c", "l"], chain(1), PAGE) == [Placement("l", 0)]


chains = st.lists(st.integers(0, 1), max_size=5).map(lambda pages: chain(*pages))


@given(
    st.lists(
        st.tuples(
            st.sampled_from("abcd"), st.sampled_from(["add", "add", "reset", "forget"]), chains
        )
    ),
    chains,
)
def test_depths_are_those_of_each_workers_own_pages(events, asked):
    router, held = Router(), {}
    for address, action, names in events:
        if action == "forget":
            router.forget(address)
            held.pop(address, None)
            continue
        if action == "reset" or address not in held:
            router.reset(address, "decode")
            held[address] = set()
        router.update(address, names, [], 0, 0)
        held[address] |= set(names)
    expected = {address: len(own.intersection(asked)) for address, own in held.items()}
    assert dict(router.rank(list(held), asked, PAGE, most=4)) == expected
