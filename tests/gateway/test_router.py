from contextlib import ExitStack

from splitserve.gateway.router import Router
from splitserve.naming import page_names

WORKERS = ["a", "b"]


def route(prompts, capacity=1000):
    """Where each goes, while all are still running."""
    router, chosen = Router(), []
    with ExitStack() as running:
        for prompt in prompts:
            names = page_names(b"", prompt, 1)
            chosen.append(router.rank(WORKERS, names)[0])
            running.enter_context(router.dispatch(chosen[-1], names, capacity))
    return chosen


def test_questions_on_one_document_follow_it():
    assert route([[*range(60), question] for question in range(16)]) == ["a"] * 16


def test_unrelated_prompts_are_spread():
    assert route([[first] * 10 for first in range(4)]) == ["a", "b", "a", "b"]


def test_load_outweighs_a_short_shared_prefix():
    assert route([[0, 0, *[own] * 10] for own in range(1, 9)]).count("b") == 4
