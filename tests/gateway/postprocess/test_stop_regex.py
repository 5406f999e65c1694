"""Stop regexes match as the `regex` module says, and cost the gateway little whatever they are."""

import asyncio
import random
import time

import psutil
import pytest

from splitserve.errors import InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.postprocess.detokenizer import Detokenizer
from splitserve.gateway.postprocess.stop_regex import StopRegexMatcher
from splitserve.gateway.schema.base import parse
from splitserve.gateway.schema.options import Options
from splitserve.gateway.schema.stop_regex import backtracking, sandbox, syntax
from splitserve.gateway.schema.stop_regex.compiler import check_stop_regex, current_compiler
from tests.support.servers import until

ATOMS = *"ababAé\n .^$", "ab", "[ab]", "[^a]", "[a-k]", r"\p{Lu}", r"\P{L}"
ATOMS += r"\w", r"\W", r"\s", r"\d", r"\b", r"\B", r"\Z"
REPEATS = "*", "+", "?", "{2}", "{1,3}", "{2,}"
FLAGS = "", "", "(?i)", "(?m)", "(?s)", "(?a)"


@pytest.fixture
def account():
    with budget.Budget(1 << 30).open_account() as account:
        yield account


def feed(patterns, tokens):
    """Return the text before the stop, and the stop."""
    detokenizer = Detokenizer([], patterns)
    text = ""
    for token in tokens:
        text += detokenizer.feed(token.encode(), last=False)
        if detokenizer.stopped:
            break
    return text, detokenizer.matched_stop


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(ATOMS)
    first, second = (random_pattern(rng, rng.randrange(depth)) for _ in range(2))
    is_atom = first in ATOMS
    repeat = (first if is_atom else f"({first})") + rng.choice(REPEATS)
    return rng.choice([first + second, f"({first}|{second})", repeat])


def test_the_automaton_finds_the_matches_and_partial_matches_of_the_module(account):
    rng = random.Random(0)
    num_compared = 0
    while num_compared < 6000:
        source = rng.choice(FLAGS) + random_pattern(rng, 4) + random_pattern(rng, 1)
        if not syntax.build_automaton(syntax.parse(source), {}):
            continue
        if backtracking.matches_empty_text(source, 10)[0]:
            with pytest.raises(ValueError, match="matches the empty text"):
                check_stop_regex(source)
            continue
        matcher = StopRegexMatcher([source])
        alphabet = rng.choice(["ab", "ab \n", "aAbé É\n1K\u212a"])
        text = ""
        offset = 0
        for _ in range(12):
            num_held = len(text) - offset
            token = "".join(rng.choices(alphabet, k=rng.randrange(4)))
            text += token
            may_stop = rng.random() < 0.7
            matches, partial_start = matcher.scan(token, num_held, may_stop=may_stop)
            expected, _ = backtracking.scan_text(source, text, offset, may_stop, 10)
            num_compared += 1
            if not expected.is_partial:
                assert matches == [(expected.end - offset, expected.start - offset)], source
                break
            assert (matches, offset + partial_start) == ([], expected.start), (source, text)
            offset += rng.choice([0, partial_start, partial_start])  # Another stop may hold more.


@pytest.mark.parametrize(
    ("pattern", "token", "end"),
    [("(a+)+b", "aaaa", "b"), (r"(\w+\s?)+\.$", "word ", "."), ("(?i)(a|aa|A)+é", "aA", "É")],
)
def test_a_pattern_that_would_backtrack_takes_linear_time(pattern, token, end):
    started_at = time.thread_time()
    assert feed([pattern], ["!", *[token] * 3000, end]) == ("!", token * 3000 + end)
    assert time.thread_time() - started_at < 5


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"(?<=\d)\.(?!\d\d)", "a. 1. b", ("a. 1", ".")),
        (r"(\w)\1", "a bcc d", ("a b", "cc")),
        (r"<.*?>", "a<b><c>", ("a", "<b>")),
        (r"\((?:[^()]|(?R))*\)", "f(x) y", ("f", "(x)")),
        (r"(?:stop){s<=1}!", "a stap! b", ("a ", "stap!")),
        (r"(?fi)straße", "a STRASSE b", ("a ", "STRASSE")),
        (r"x(?:a{99}){99}|b", "a b", ("a ", "b")),
    ],
)
def test_the_whole_syntax_of_the_module_works(pattern, text, expected):
    assert feed([pattern], text) == expected


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?x)((a{9 9 9}){9 9 9}){9 9 9}", "repeats are written out"),
        ("(a{999}(?#)){999}", "repeats are written out"),
        ("(" * 40 + "a" + "+)" * 40, "repeats are written out"),
        (r"(?fi)[\w-]{9999}", "repeats are written out"),
        ("(?R)|a", "too long|too much memory"),
        ("a*", "matches the empty text"),
        ("(?=a)|", "matches the empty text"),
        ("(", "not a usable"),
        ("(?au)a", "not a usable"),
        (r"\L<words>", "not a usable"),
    ],
)
def test_a_pattern_is_refused_by_its_cause_and_at_little_cost(pattern, cause):
    started_at = time.thread_time()
    with pytest.raises(InvalidRequestError, match=f"stop_regex.0: .*({cause})"):
        parse(Options, {"stop_regex": pattern})
    assert time.thread_time() - started_at < 0.5


@pytest.mark.parametrize("pattern", [r"(a|aa)+\1b(?!c)", "a((?1)|b)", "(?:(?:a+){e}){9}(?!)"])
def test_backtracking_is_limited_and_happens_in_another_process(pattern):
    rss = psutil.Process().memory_info().rss
    with pytest.raises(InvalidRequestError, match="stop_regex: takes too"):
        feed([pattern], ["a"] * 2000)
    assert psutil.Process().memory_info().rss - rss < 20e6
    assert feed(["(?<=a)b"], "cab") == ("ca", "b")


def test_all_choices_share_one_compile_and_one_limit_of_time(account, monkeypatch):
    pattern = r"(a|aa)+\1b(?!c)"
    check_stop_regex(pattern)
    monkeypatch.delattr(syntax, "parse")
    monkeypatch.setattr(sandbox, "_SECONDS_PER_TOKEN", 0)
    with pytest.raises(InvalidRequestError, match="too long"):
        for _ in range(20_000):
            feed([pattern], ["a" * 15 + "-b"])  # One choice alone stays far within the limit.


def test_large_patterns_are_not_compiled_again_at_every_token(account):
    patterns = [f"(?:a{{400}}){{50{digit}}}" for digit in range(4)]  # The cache holds only two.
    with pytest.raises(InvalidRequestError, match="too long"):
        feed(patterns, "b" * 20)


@pytest.mark.parametrize("repeat", ["a{1,100}", "a{2000}"])
def test_many_different_patterns_are_charged_to_their_request(repeat):
    with budget.Budget(1 << 20).open_account():
        compiler = current_compiler()
        with pytest.raises(InvalidRequestError, match="its stop regexes"):
            for number in range(100):
                compiler.compile(f"{number}{repeat}")
    with budget.Budget(1 << 20).open_account():
        assert current_compiler() is not compiler


def test_matching_ends_when_its_request_is_cancelled():
    async def scenario():
        outcome = []

        def work():
            try:
                outcome.append("started")
                feed([".{200}b"], ["a" * 1_000_000])
            except asyncio.CancelledError:
                outcome.append("cancelled")

        with budget.Budget(1 << 30).open_account():
            task = asyncio.create_task(budget.run_in_thread(work))
            await until(lambda: outcome)
            task.cancel()
            await until(lambda: "cancelled" in outcome)

    asyncio.run(scenario())


def test_a_long_key_of_logit_bias_is_refused_before_it_is_read():
    with pytest.raises(InvalidRequestError, match="logit_bias: its keys must be token ids"):
        parse(Options, {"logit_bias": {"9" * 4000: 1}})
