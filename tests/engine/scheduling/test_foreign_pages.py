"""The cache knows every page that depends on one from a worker of other parallel sizes."""

import random
from dataclasses import replace

import pytest

from splitserve.engine.scheduling.sequence import Progress
from tests.support.simulation import PAGE_SIZE, Simulation


class MixedFleet(Simulation):
    """Tracks which pages really depend on those from the source "other"."""

    def __init__(self, num_pages):
        super().__init__(num_pages)
        self.differing_pages = set()
        self._deliver = self.scheduler.fills.deliver
        self.scheduler.fills.deliver = self._deliver_with_origin

    def foreign_flags(self, sequence):
        return list(map(self.cache.is_foreign, self.cache.match(sequence.page_hashes)))

    def _deliver_with_origin(self, fill, delivery):
        is_foreign = fill.source.address == "other"
        if is_foreign:
            self.differing_pages.add(fill.undelivered_pages[0])
        self._deliver(fill, replace(delivery, is_foreign=is_foreign))

    def _run_slice(self, sequence, slice_):
        for index in range(slice_.start // PAGE_SIZE, len(slice_.page_table)):
            if self.differing_pages.intersection(slice_.page_table[:index]):
                self.differing_pages.add(slice_.page_table[index])
        return super()._run_slice(sequence, slice_)

    def _poison(self, page):
        super()._poison(page)
        self.differing_pages.discard(page)


def test_foreign_pages_are_those_from_the_first_that_was_fetched():
    fleet = MixedFleet(num_pages=20)
    prompt = list(range(13))
    fleet.submit(prompt[:5], 1, sources=["same"])
    fleet.run()
    fetched = fleet.submit(prompt[:9], 1, sources=["other"])
    fleet.run()
    assert fleet.foreign_flags(fetched) == [False, True]
    computed = fleet.submit(prompt, 5)
    sibling = fleet.submit([*prompt[:4], 9, 9, 9, 9, 9], 1)
    fleet.run()
    assert fleet.foreign_flags(computed) == [False, True, True, True]
    assert fleet.foreign_flags(sibling) == [False, False]

    for length, is_foreign in [(4, False), (8, True)]:
        lease = fleet.submit(prompt[:length], cached_only=True)
        fleet.run()
        progress = fleet.events[lease][-1]
        assert isinstance(progress, Progress) and progress.is_foreign == is_foreign
        fleet.table.finish(lease)

    fleet.cache.flush()
    afresh = fleet.submit(prompt, 5)
    fleet.run()
    assert fleet.foreign_flags(afresh) == [False] * 4


@pytest.mark.parametrize("seed", range(10))
def test_no_page_that_differs_passes_for_our_own(seed):
    """Greedy outputs coincide, so sequences also publish pages that another has published."""
    rng = random.Random(seed)
    fleet = MixedFleet(num_pages=12)
    for _ in range(300):
        if len(fleet.table.waiting) < 3:
            prompt = [rng.randrange(2), *[0] * rng.choice([2, 3, 7, 9])]
            fleet.submit(prompt, rng.randint(1, 10), sources=rng.choice([[], ["same"], ["other"]]))
        fleet.step()
        for fill in list(fleet.fills):
            rng.choice([fleet.advance_fill] * 5 + [fleet.end_fill])(fill)
        for page_hash in fleet.cache.page_hashes():
            page, _ = fleet.cache.locate(page_hash)
            assert fleet.cache.is_foreign(page) or page not in fleet.differing_pages
