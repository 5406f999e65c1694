"""Prompts with images hold up no other request."""

from types import SimpleNamespace

from splitserve.engine.images.queue import ImageQueue
from splitserve.engine.scheduling.encoder_cache import EncoderCache
from splitserve.request import ImageSpan, Source, Tile
from tests.engine.scheduling.test_fairness import distinct
from tests.support.simulation import Simulation


def with_tile(sequence, key, start):
    sequence.images = (ImageSpan(key, start, height=1, width=2),)
    return sequence


def begin(span, tile):
    return SimpleNamespace(span=span)


def test_a_prompt_without_a_place_gives_up_its_tile():
    sim = Simulation(99, max_running=1)
    sim.table.images = EncoderCache(capacity_tokens=2)
    spec = SimpleNamespace(token_pixels=1)
    tower = SimpleNamespace(spec=spec, work_of=lambda span: 1, begin=begin)
    queue = ImageQueue(tower, sim.scheduler, pixel_seconds=9, reuse=True, adapting_tower=set())
    with_tile(sim.submit(distinct(1, 40), 1), b"low", 30)
    sim.table.images.add(b"low", [0, 0])
    sim.step()
    with_tile(sim.submit(distinct(2, 9), 1, priority=1), b"high", 0)
    sim.step()
    assert not queue.plan()
    queue.supply(b"high", Tile(bytes(6), [1] * 3, [0] * 3))
    assert queue.plan()


def test_a_cancelled_fill_that_needs_pixels_is_not_kept_for_others():
    sim = Simulation(99)
    first = with_tile(sim.submit(distinct(1, 40), 1, sources=[Source("a")]), b"tile", 30)
    sim.step()
    sim.submit(distinct(1, 20), 1)
    sim.step()
    assert first in sim.table.fill_of
    sim.scheduler.cancel(first)
    sim.step()
    assert first not in sim.table.fill_of


def test_a_lease_of_cached_pages_needs_no_tile():
    sequence = with_tile(Simulation(99).submit(distinct(1, 40)), b"tile", 30)
    sequence.truncate_to_lease(2)
    assert not sequence.images_left
