"""Mistakes in a program that are found before any call, and faults of a back end."""

import asyncio
import time

import pytest

import splitserve as sgl
from splitserve.lang import execution
from splitserve.lang.backend import Backend, Progress


class BreaksOff(Backend):
    def run(self, calls, session):
        yield 0, Progress("half")

    def render(self, turns):
        raise sgl.UnavailableError("gone")


def run(body, **options):
    return sgl.function(body).run(backend=BreaksOff(), **options)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: sgl.gen("x", temprature=1), "temprature"),
        (lambda: sgl.gen("x", regex="a", schema={}), "regex cannot be combined with schema"),
        (lambda: sgl.gen("x", dtype=list), "dtype"),
        (lambda: sgl.gen("x", schema=7), "schema"),
        (lambda: sgl.select("x", []), "choices"),
        (lambda: sgl.select("x", "yes"), "choices"),
        (lambda: sgl.select("x", ["a"], temperature=1), "temperature"),
        (lambda: f"{sgl.gen('x')}", "f-string"),
        (lambda: sgl.video("cat.mp4"), "text and images"),
        (lambda: run(lambda s: s.__iadd__(None)), "NoneType"),
        (lambda: run(lambda s: s.user(sgl.user("a"))), "the user role is open"),
        (lambda: run(lambda s: s.fork(2).join("merge")), "mode"),
        (lambda: run(lambda s: s.fork(2).__iadd__(["a"])), "1 items for 2 branches"),
        (lambda: run(lambda s: s["y"]), "no variable 'y'"),
        (lambda: run(lambda s, question: None), "question"),
        (lambda: run(lambda s: None, questoin=1), "questoin"),
        (
            lambda: sgl.function(lambda s, a: None).run_batch([{"a": 1}, {}], backend=BreaksOff()),
            "row 1",
        ),
        (lambda: sgl.set_default_backend("http://127.0.0.1"), "RuntimeEndpoint"),
        (lambda: sgl.RuntimeEndpoint("localhost:30000"), "http://"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises((TypeError, ValueError, KeyError, NotImplementedError), match=cause):
        mistake()


def test_a_reply_that_breaks_off_is_an_error_and_not_a_value():
    state = run(lambda s: s.__iadd__("a" + sgl.gen("x")))
    with pytest.raises(sgl.SplitserveError, match="ended before"):
        state["x"]


def test_a_programs_own_parameter_wins_over_an_option():
    program = sgl.function(lambda s, n, stop: (n, stop)).bind(stop="!")
    assert program.run(n=3, backend=BreaksOff()).ret_value == (3, "!")
    states = program.run_batch([{}, {"n": 4}], n=3, backend=BreaksOff())
    assert [state.ret_value for state in states] == [(3, "!"), (4, "!")]


def test_a_call_that_cannot_be_sent_is_an_error_on_the_timers_thread_too():
    class Refuses(BreaksOff):
        def batches(self, calls):
            raise ValueError("unsendable")

    def program(s):
        first, _ = s.fork(2)
        first += sgl.gen("x")
        time.sleep(0.1)

    assert "unsendable" in str(sgl.function(program).run(backend=Refuses()).error())


def test_a_wide_fork_is_sent_whole(monkeypatch):
    sizes = []

    class Counts(BreaksOff):
        def batches(self, calls):
            sizes.append(len(calls))
            return [list(range(len(calls)))]

    monkeypatch.setattr(execution, "_GATHER_SECONDS", 0)
    sgl.function(lambda s: s.fork(300).__iadd__(sgl.gen("x"))).run(backend=Counts()).error()
    assert sizes == [300]


def test_a_blocking_read_on_the_programs_loop_does_not_hang():
    async def program(s):
        s["x"] = 1

    async def start(body):
        return await sgl.function(body).run_async(backend=BreaksOff(), stream=True)

    async def scenario():
        assert (await start(lambda s: s.set_var("x", 1)))["x"] == 1
        state = await start(program)
        with pytest.raises(RuntimeError, match="get_async"):
            state["x"]
        assert (await state)["x"] == 1
        state = await start(program)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        with pytest.raises(sgl.SplitserveError, match="cancelled"):
            await state

    asyncio.run(scenario())
