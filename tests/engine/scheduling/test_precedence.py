"""Priorities within a tenant, shares among tenants, and the target gap of streams."""

import pytest

from splitserve.common.rates import Rates, Work
from splitserve.engine.scheduling.starvation import MAX_STALL_SECONDS
from tests.engine.scheduling.test_fairness import assert_right_answers, distinct
from tests.support.simulation import Simulation


def test_a_higher_priority_goes_first_and_preempts_for_pages():
    sim = Simulation(4, max_running=2)
    low = sim.submit(distinct(1, 10), 5)
    for _ in range(3):
        sim.step()
    high = sim.submit(distinct(2, 10), 5, priority=1)
    while len(sim.output(high)) < 5:
        sim.step()
    assert len(sim.output(low)) < 5
    assert sim.table.totals.preemptions == 1
    assert_right_answers(sim)


def test_a_low_priority_waits_only_for_a_bounded_time():
    sim = Simulation(64, max_running=1)
    low = sim.submit([1], 2, priority=-1)
    while not sim.output(low):
        sim.submit([2], 2)
        sim.now += 0.5
        sim.step()
        assert sim.now < MAX_STALL_SECONDS + 2
    assert sim.now >= MAX_STALL_SECONDS
    assert_right_answers(sim)


@pytest.mark.parametrize("max_running", [1, 3, 4])
def test_busy_tenants_get_equal_tokens_whatever_they_offer(max_running):
    sim = Simulation(999, max_running=max_running)
    heavy = [sim.submit([number], 20, tenant="heavy", priority=9) for number in range(100)]
    light = [sim.submit([number], 20, tenant="light") for number in range(60)]
    for _ in range(400):
        sim.now += 0.01
        sim.step()
    counts = [sum(len(sim.output(sequence)) for sequence in group) for group in (heavy, light)]
    assert sum(counts) == 400 * max_running
    assert counts[0] == pytest.approx(counts[1], rel=0.15)
    while sim.step():
        sim.now += 0.01
    assert_right_answers(sim)


def test_a_light_tenants_prompt_goes_before_a_heavy_ones_queue():
    sim = Simulation(999)
    for number in range(20):
        sim.submit(distinct(number, 30), 1, tenant="heavy")
    for _ in range(3):
        sim.step()
    light = sim.submit(distinct(99, 12), 1, tenant="light")
    sim.step()
    assert list(sim.step().slices) == [light]
    assert_right_answers(sim)


def test_a_dominant_tenant_gets_short_steps_and_no_part_of_anothers():
    sim = Simulation(999)
    heavy = sim.submit(distinct(1, 99), 1, tenant="heavy")
    for _ in range(3):
        assert len(sim.step().slices[heavy].tokens) == 6
    for number in (2, 3):
        light = sim.submit(distinct(number, 2), 1, tenant="light")
        slices = sim.step().slices
    assert list(slices) == [light]
    assert len(sim.step().slices[heavy].tokens) == 6 // 4
    assert_right_answers(sim)


@pytest.mark.parametrize(
    ("lends_cores", "num_heavy", "light_length", "gives_way"),
    [(True, 5, 9, True), (False, 5, 9, False), (True, 3, 9, False), (True, 5, 90, False)],
    ids=["overloaded", "cores of its own", "not overloaded", "more than its share"],
)
def test_a_dominant_tenant_leaves_shared_cores_to_anothers_prompt(
    lends_cores, num_heavy, light_length, gives_way
):
    sim = Simulation(999, max_running=4, lends_cores=lends_cores)
    heavy = [sim.submit([number], 60, tenant="heavy") for number in range(num_heavy)]
    for _ in range(20):
        sim.step()
    light = sim.submit(distinct(99, light_length), 2, sources=["a"], tenant="light")
    num_tokens = len(sim.output(heavy[0]))
    while not sim.output(light):
        sim.step()
        for fill in list(sim.fills):
            sim.advance_fill(fill)
    assert (len(sim.output(heavy[0])) == num_tokens) == gives_way
    assert heavy[0] in sim.step().slices
    assert_right_answers(sim)


@pytest.mark.parametrize("lends_cores", [True, False])
def test_on_shared_cores_the_first_token_after_a_fill_waits_for_no_prompt(lends_cores):
    sim = Simulation(999, lends_cores=lends_cores)
    local = sim.submit(distinct(1, 90), 1)
    fetched = sim.submit(distinct(2, 9), 2, sources=["a"])
    while fetched not in (slices := sim.step().slices):
        for fill in list(sim.fills):
            sim.advance_fill(fill)
    assert (local in slices) != lends_cores
    assert local in sim.step().slices
    assert_right_answers(sim)


@pytest.mark.parametrize(("target", "num_tokens"), [(0.0215, 10), (0.0315, 20), (0.001, 1)])
def test_a_step_has_as_much_of_a_prompt_as_keeps_the_target_gap(target, num_tokens):
    sim = Simulation(64, prompt_budget_while_decoding=50, target_gap_seconds=target)
    sim.submit([1], 9)
    sim.step()
    sim.scheduler.timer.rates = Rates(0.01, 0.001, 1e-12, 0.001, 1e-12)
    prompt = sim.submit(distinct(2, 60), 1)
    assert len(sim.step().slices[prompt].tokens) == num_tokens
    assert_right_answers(sim)


def test_rates_are_learnt_from_steps():
    true = Rates(step=0.02, decode_token=1e-3, decode_key=2e-6, prompt_token=4e-4, prompt_key=1e-7)
    steps = [
        Work(steps=1, decode_tokens=1, decode_keys=100),
        Work(steps=1, decode_tokens=30, decode_keys=3000),
        Work(steps=1, decode_tokens=8, decode_keys=40_000),
        Work.of_prompt(0, 256)._replace(steps=1),
        Work.of_prompt(8000, 8256)._replace(steps=1),
    ]
    rates = Rates.guess(step=0.005, token=0.002)
    for work in steps * 100:
        rates = rates.fitted(work, true.seconds(work))
    for work in steps:
        assert rates.seconds(work) == pytest.approx(true.seconds(work), rel=0.05)


@pytest.mark.parametrize("precedence", [{"tenant": "light"}, {"tenant": "heavy", "priority": 1}])
def test_a_shared_prefix_does_not_make_a_request_wait_for_a_later_turn(precedence):
    sim = Simulation(999, max_running=32)
    for number in range(20):
        sim.submit(distinct(number, 30), 1, tenant="heavy")
    sim.submit(distinct(50, 30), 1, tenant="heavy")
    sim.step()
    urgent = sim.submit(distinct(50, 12), 1, **precedence)
    for _ in range(8):
        sim.step()
    assert sim.output(urgent)
    assert_right_answers(sim)
