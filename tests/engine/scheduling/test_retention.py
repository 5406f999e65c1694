from splitserve.request import Retention
from tests.support.simulation import PAGE, Simulation


def run(sim, token, pages, program=None, seconds=60):
    sequence = sim.submit([token] * (pages * PAGE), 1)
    sequence.retention = program and Retention(program, seconds)
    sim.run()
    return sequence.page_hashes


def test_retained_pages_go_last_but_hold_nobody_up():
    sim = Simulation(8)
    kept, plain = run(sim, 1, 3, "a"), run(sim, 2, 3)
    run(sim, 3, 5)
    assert (sim.cache.depth(kept), sim.cache.depth(plain)) == (3, 0)
    run(sim, 4, 7)
    assert sim.cache.depth(kept) == 1


def test_programs_retain_half_the_pool_and_the_longest_silent_makes_way():
    sim = Simulation(12)
    chains = [run(sim, token, 3, program) for token, program in enumerate("abc")]
    run(sim, 9, 6)
    assert list(map(sim.cache.depth, chains)) == [0, 3, 3]
    long = run(sim, 8, 10, "c")
    run(sim, 9, 6)
    assert (sim.cache.retained, sim.cache.depth(long)) == (6, 6)


def test_retention_ends_with_a_release_or_its_time_which_is_capped():
    sim = Simulation(12)
    for token, seconds in enumerate([5, 10**9, 10**9]):
        run(sim, token, 2, str(token), seconds)
    counts = []
    sim.table.retainer.release("2")
    for sim.now in (4, 6, 599, 601):
        sim.step()
        counts.append(sim.cache.retained)
    assert counts == [4, 2, 2, 0]


def test_a_call_that_ends_after_its_programs_release_retains_nothing():
    sim = Simulation(12)
    sim.submit([1] * 2 * PAGE, 4).retention = Retention("a", 60)
    sim.step()
    sim.table.release_program("a")
    sim.run()
    assert not sim.cache.retained
