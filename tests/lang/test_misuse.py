"""Mistakes that are found before any call, and faults of a back end."""

import pytest

import splitserve as sgl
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
        (lambda: sgl.image("cat.png"), "text only"),
        (lambda: run(lambda s: s.__iadd__(None)), "NoneType"),
        (lambda: run(lambda s: s.user(sgl.user("a"))), "the user role is open"),
        (lambda: run(lambda s: s.fork(2).join("merge")), "mode"),
        (lambda: run(lambda s: s["y"]), "no variable 'y'"),
        (lambda: run(lambda s, question: None), "question"),
        (lambda: run(lambda s: None, questoin=1), "questoin"),
        (lambda: sgl.function(lambda s, a: None).run_batch([{"a": 1}, {}]), "row 1"),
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
