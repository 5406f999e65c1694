"""A job with many sequences, or a fill that is slow, keeps no other request waiting."""

import random
from collections import Counter, namedtuple
from types import SimpleNamespace

import pytest

from splitserve.engine.logits_processor import MaskTimeBudget
from splitserve.engine.scheduling.job_queue import MAX_CANDIDATES, JobQueue
from splitserve.engine.scheduling.load import measure_load
from splitserve.engine.scheduling.sequence import SequenceStatus
from tests.support.simulation import Simulation, expected_output


def distinct(number, length):
    """Return a prompt that shares no page with that of another number."""
    return [number, *[0] * (length - 1)]


def assert_right_answers(sim):
    sim.run()
    for sequence in sim.events:
        prompt = sequence.tokens[: sequence.prompt_length]
        assert sim.output(sequence) == expected_output(prompt, sequence.params.max_tokens)


@pytest.mark.parametrize("num_jobs", [3, 150, 1000])
def test_the_candidates_are_the_first_by_turn_and_then_by_arrival(num_jobs):
    rng = random.Random(num_jobs)
    Waiting = namedtuple("Waiting", "arrival_time job tenant priority", defaults=["", 0])
    sequences = [Waiting(rng.random(), rng.randrange(num_jobs)) for _ in range(600)]
    queue = JobQueue()
    for sequence in sequences:
        queue.add(sequence)
    admitted = rng.sample(sorted(sequences)[:200], 100)
    for sequence in admitted:
        queue.remove(sequence)

    next_turn = Counter(sequence.job for sequence in admitted)
    turn_of = {}
    for sequence in sorted(queue):
        turn_of[sequence] = next_turn[sequence.job]
        next_turn[sequence.job] += 1
    assert queue.candidates(admitted) == sorted(turn_of, key=turn_of.get)[:MAX_CANDIDATES]


@pytest.mark.parametrize("length", [2, 3], ids=["too short to fetch", "computed in one step"])
def test_sequences_that_wait_for_fills_leave_their_places_to_others(length):
    sim = Simulation(64, max_running=2)
    for number in range(5):
        sim.submit(distinct(number, 9), 3, sources=["a"])
    short = sim.submit(distinct(9, length), 2, sources=["a"])
    sim.step()
    sim.step()
    assert len(sim.output(short)) == 2
    assert len(sim.fills) == 2
    assert_right_answers(sim)


def test_a_borrowed_place_goes_back_when_the_fill_ends():
    sim = Simulation(64, max_running=1)
    filled = sim.submit(distinct(1, 5), 3, sources=["a"])
    borrower = sim.submit([2], 9)
    assert list(sim.step().slices) == [borrower]
    while sim.fills:
        sim.advance_fill(*sim.fills)
    assert list(sim.step().slices) == [filled]
    assert_right_answers(sim)


def test_a_lease_that_only_waits_for_its_reader_has_no_place():
    sim = Simulation(64, max_running=1)
    sim.submit(distinct(1, 4))
    second = sim.submit(distinct(2, 4))
    sim.run()
    assert sim.events[second][-1].end == 4


def test_a_lone_job_has_every_place_and_shares_them_at_once():
    sim = Simulation(999, max_running=4)
    large = [sim.submit([number], 20, job="large") for number in range(200)]
    assert list(sim.step().slices) == large[:4]
    other = [sim.submit([number], 2, job="other") for number in range(3)]
    assert set(sim.step().slices) == {*large[:2], *other[:2]}
    for _ in range(4):
        sim.step()
    assert set(sim.step().slices) == set(large[:4])
    assert sim.table.totals.preemptions == 0
    assert_right_answers(sim)


def test_a_job_keeps_one_place_under_a_flood_of_requests():
    sim = Simulation(99, max_running=2)
    large = [sim.submit([number], 3, job="large") for number in range(4)]
    for _ in range(12):
        for _ in range(3):
            sim.submit([5], 2)
        sim.step()
    assert all(sequence.status is SequenceStatus.DONE for sequence in large)


def test_single_requests_keep_their_order():
    sim = Simulation(99, max_running=2)
    sequences = [sim.submit(distinct(number, 7), 3) for number in range(6)]
    started = {}
    while step := sim.step():
        started |= step.slices
    assert list(started) == sequences


@pytest.mark.parametrize("sources", [(), ("a",)], ids=["running", "filling"])
def test_a_job_gives_up_pages_to_a_smaller_one(sources):
    sim = Simulation(9)
    for number in range(4):
        sim.submit(distinct(number, 10), 2, sources=sources, job="large")
    sim.step()
    small = sim.submit([9], 1)
    sim.step()
    sim.step()
    assert sim.output(small)
    assert sim.table.totals.preemptions == 1
    assert_right_answers(sim)


def test_a_job_gives_up_an_adapter_slot_to_a_smaller_one():
    sim = Simulation(64, max_adapters=2)
    for number in range(2):
        sim.submit([number], 9, job="large").adapter = str(number)
    sim.step()
    small = sim.submit([9], 1)
    small.adapter = "third"
    sim.step()
    assert sim.output(small)
    assert_right_answers(sim)


@pytest.mark.parametrize(("num_prompts", "length"), [(1, 200), (40, 5)], ids=["long", "many"])
def test_a_short_prompt_does_not_wait_for_another_job_s_prompts(num_prompts, length):
    sim = Simulation(200, max_running=64)
    for number in range(num_prompts):
        sim.submit(distinct(number, length), 1, job="large")
    sim.step()
    short = sim.submit(distinct(99, 6), 1)
    sim.step()
    sim.step()
    sim.step()
    assert sim.output(short)
    assert_right_answers(sim)


def test_a_long_prompt_advances_under_a_flood_of_short_ones():
    sim = Simulation(200)
    long = sim.submit(distinct(99, 30), 1)
    for number in range(10):
        sim.submit(distinct(number, 6), 1)
        sim.step()
    assert sim.output(long)


def test_slow_masks_are_spread_over_steps_only_while_others_wait():
    sim = Simulation(64, prompt_budget=8)
    processor = SimpleNamespace(mask_time_budget=MaskTimeBudget(mean_seconds=0.009))
    for number in range(7):
        sim.submit([number], 9, job="large").logits_processor = processor
    assert len(sim.step().slices) == 7
    sim.submit([9], 2)
    assert len(sim.step().slices) == 3 + 1
    assert_right_answers(sim)


def test_the_load_can_be_measured_while_a_lease_is_cut_short():
    sim = Simulation(64)
    lease = sim.submit(distinct(1, 40))

    class CutWhenRead(dict):
        def __contains__(self, page_hash):
            lease.truncate_to_lease(0)  # as the engine's thread may, at any moment
            return False

    sim.cache._page_by_hash = CutWhenRead()
    assert (
        measure_load([lease], sim.cache, sim.scheduler.policy, sim.scheduler.timer.rates).waiting
        == 1
    )
