"""The scheduler's choices in set scenarios: sharing, budgets, preemption, fills and faults."""

import math

import pytest

from splitserve.engine.scheduling.fill import Delivery
from splitserve.engine.scheduling.sequence import SequenceStatus
from splitserve.errors import SplitserveError, UnavailableError
from splitserve.prefill.policy import MAX_OVERTAKE_SECONDS, longest_prefix_first
from splitserve.request import Score
from tests.support.simulation import Simulation, expected_output

DOCUMENT = [0, 1, 2, 0] * 5


def test_a_pending_prefix_is_computed_once():
    sim = Simulation(64)
    sequences = [sim.submit([*DOCUMENT, question], 1) for question in range(3)]
    sim.run()
    assert sim.num_computed_tokens == len(DOCUMENT) + 3
    assert [sim.events[sequence][-1].trace.cached for sequence in sequences] == [0, 20, 20]


def test_a_fully_cached_prompt_runs_its_last_page_again():
    sim = Simulation(64)
    sim.submit(DOCUMENT, 1)
    sim.run()
    again = sim.submit(DOCUMENT, 3)
    sim.run()
    assert sim.output(again) == expected_output(DOCUMENT, 3)
    assert sim.events[again][-1].trace.cached == 16


def test_prompts_get_the_small_budget_beside_a_decoding_sequence():
    sim = Simulation(64)
    decoding = sim.submit([1] * 6, 9)
    assert len(sim.step().slices[decoding].tokens) == 6
    prompt = sim.submit(DOCUMENT, 1)
    sizes = {sequence: len(slice_.tokens) for sequence, slice_ in sim.step().slices.items()}
    assert sizes == {decoding: 1, prompt: 3}


def test_the_newest_is_preempted_and_resumes():
    sim = Simulation(6)
    old = sim.submit([0] * 3, 16)
    new = sim.submit([1] * 3, 16)
    while not (sim.output(new) and new.status is SequenceStatus.WAITING):
        assert sim.step()
    assert old.status is SequenceStatus.RUNNING
    sim.run()
    assert sim.output(new) == expected_output([1] * 3, 16)


def test_headroom_keeps_a_newcomer_out_instead():
    sim = Simulation(6, headroom_tokens=16)
    old = sim.submit([0] * 3, 16)
    new = sim.submit([1] * 3, 16)
    while old.status is not SequenceStatus.DONE:
        assert not sim.output(new)
        sim.step()
    sim.run()
    assert len(sim.output(new)) == 16


def test_a_cold_request_is_overtaken_for_a_bounded_time():
    sim = Simulation(64, order=longest_prefix_first, max_running=1)
    sim.submit(DOCUMENT, 1)
    sim.run()
    cold = sim.submit([2] * 5, 1)
    while cold.status is not SequenceStatus.DONE:
        sim.submit([*DOCUMENT, 1], 1)
        sim.step()
        sim.now += 1
        assert sim.now < 3 * MAX_OVERTAKE_SECONDS
    waited = sim.events[cold][-1].trace.queue_ms / 1e3
    assert MAX_OVERTAKE_SECONDS <= waited < MAX_OVERTAKE_SECONDS + 1.1


def test_a_fill_outlives_its_request_only_while_it_is_awaited():
    sim = Simulation(64)
    first, second = (sim.submit([*DOCUMENT, last], 1, sources=["a"]) for last in (0, 1))
    sim.step()
    sim.scheduler.cancel(first)
    sim.step()
    assert (len(sim.fills), sim.cancelled_fills) == (1, set())
    sim.scheduler.cancel(second)
    sim.step()
    assert sim.cancelled_fills == set(sim.fills)


def test_a_fill_with_too_few_pages_reserves_nothing_and_its_retry_is_no_hit():
    sim = Simulation(7)
    sim.submit([1] * 3, 12)
    filled = sim.submit(DOCUMENT, 1, sources=["a"])
    for _ in range(8):
        sim.step()
    sim.advance_fill(*sim.fills)
    assert (list(filled.page_table), filled.status) == ([], SequenceStatus.WAITING)
    sim.num_source_cached_tokens = 16
    sim.run()
    trace = sim.events[filled][-1].trace
    assert (trace.cached, trace.computed, trace.transferred) == (0, 20, 19)


def test_small_requests_do_not_take_the_pages_of_a_fill_that_came_first():
    sim = Simulation(5)
    large = sim.submit(DOCUMENT, 1, sources=["a"])
    small = sim.submit([1], 4)
    sim.step()
    assert (large.status, small.status) == (SequenceStatus.FILLING, SequenceStatus.WAITING)


def test_a_fill_is_preempted_before_any_older_decoding_sequence():
    sim = Simulation(7)
    decoding = [sim.submit([first] * 3, 5) for first in (1, 2)]
    filled = sim.submit(DOCUMENT, 1, sources=["a"])
    sim.step()
    sim.advance_fill(*sim.fills)
    sim.step()
    sim.step()
    assert [sequence.status for sequence in decoding] == [SequenceStatus.RUNNING] * 2
    assert filled.status is SequenceStatus.WAITING
    sim.run()
    assert [len(sim.output(sequence)) for sequence in (*decoding, filled)] == [5, 5, 1]


def test_failed_fills_keep_what_arrived_and_fall_back_in_order():
    sim = Simulation(64)
    sequence = sim.submit(DOCUMENT, 2, sources=["a", "b"])
    tried = []
    for _ in range(2):
        sim.step()
        (fill,) = sim.fills
        tried.append((fill.source.address, fill.start))
        sim.advance_fill(fill)
        sim.advance_fill(fill)
        sim.end_fill(fill)
    sim.run()
    trace = sim.events[sequence][-1].trace
    assert tried == [("a", 0), ("b", 4)]
    assert (trace.cached, trace.computed, trace.transferred) == (0, 20, 8)


def test_the_trace_gives_each_moment_to_one_phase():
    sim = Simulation(64)
    sequence = sim.submit([0] * 5, 2, sources=["a"])
    sim.now += 1
    sim.step()
    (fill,) = sim.fills
    (page,) = sim.scheduler.fills.reserve(fill)
    sim.pool[page] = [(sequence.namespace, [0] * length) for length in range(1, 5)]
    sim.now += 10
    sim.scheduler.fills.deliver(fill, Delivery(end=4, queue_seconds=2, transfer_seconds=3))
    sim.step()
    sim.now += 7
    sim.step()
    trace = sim.events[sequence][-1].full_trace
    assert (trace.cached, trace.computed, trace.transferred) == (4, 1, 4)
    milliseconds = (trace.queue_ms, trace.prefill_ms, trace.transfer_ms, trace.decode_ms)
    assert milliseconds == pytest.approx((3000, 5000, 3000, 7000))


def test_a_request_does_not_wait_forever_for_quarantined_pages():
    sim = Simulation(6)
    stuck = sim.cache.allocate(3)
    sim.cache.quarantine(stuck)
    sim.cache.release(stuck)
    large = sim.submit(DOCUMENT, 1)
    small = sim.submit([1], 1)
    sim.run()
    assert isinstance(sim.events[large][-1], UnavailableError)
    assert len(sim.output(small)) == 1


def test_broken_logits_end_one_request():
    sim = Simulation(64)
    broken = sim.submit([0], 2)
    sound = sim.submit([1], 2)
    sim.scheduler.schedule()
    sim.scheduler.commit([Score(0, math.nan), Score(1, -1.0)])
    sim.deliver_events()
    assert isinstance(sim.events[broken][-1], SplitserveError)
    assert (broken.status, sound.status) == (SequenceStatus.DONE, SequenceStatus.RUNNING)


def test_a_pipeline_keeps_a_step_in_flight_for_each_stage():
    sim = Simulation(64, num_stages=3)
    decoding = [sim.submit([token], 20) for token in range(6)]
    for _ in range(12):
        while len(sim.table.in_flight) < 3:
            assert len(sim.scheduler.schedule().slices) == 2
        sim.commit()
    assert [len(sim.output(sequence)) for sequence in decoding] == [4] * 6


def test_a_request_for_another_adapter_is_not_starved():
    sim = Simulation(64, max_adapters=1)
    first, other, later = (sim.submit([token], 3) for token in range(3))
    first.adapter = "a"
    other.adapter = "b"
    later.adapter = "a"
    sim.step()
    assert sim.table.admitted == [first]
    sim.run()
    assert len(sim.output(other)) == len(sim.output(later)) == 3
