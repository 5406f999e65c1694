"""The figures that a benchmark computes, and how it reads and checks a stream."""

import json

import pytest

from splitserve.bench.connection import Failure, Reply
from splitserve.bench.driver import Round
from splitserve.bench.figures import Goal, compare, summarize
from splitserve.bench.stream import BadReplyError, Stream
from splitserve.bench.workloads import REPORT
from tests.support.faulty import ending, event, text

GOAL = Goal(first_token_ms=500, per_token_ms=100)


def reply(times, total_s, output_tokens):
    return Reply(
        text="", times=times, total_s=total_s, prompt_tokens=10, output_tokens=output_tokens
    )


GOOD = reply([0.1, 0.3], total_s=0.4, output_tokens=5)  # Four tokens came in its second event.


def test_goodput_needs_both_targets():
    late = reply([0.6, 0.61], total_s=0.7, output_tokens=2)
    slow = reply([0.2, 0.5], total_s=0.5, output_tokens=2)
    one_token = reply([0.4], total_s=0.4, output_tokens=1)
    played = Round([GOOD, late, slow, one_token], [Failure("HTTP 429", "")], wall_s=2)
    figures = summarize(played, GOAL)["figures"]
    expected = {
        "requests_per_s": 2,
        "goodput_per_s": 1,
        "prompt_tokens_per_s": 20,
        "output_tokens_per_s": 5,
        "first_token_p50_ms": 300,
        "first_token_p99_ms": 594,
        "per_token_p50_ms": 50,
        "gap_p50_ms": 200,
        "request_p90_ms": 640,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def rounds(*seconds, failures=()):
    return [summarize(Round([GOOD], list(failures), wall_s), GOAL) for wall_s in seconds]


def test_ratios_are_of_medians_and_above_one_is_better():
    ratios = compare({"a": rounds(4, 100, 3), "b": rounds(1, 2, 9)})["b"]["ratios"]
    assert (ratios["wall_s"], ratios["output_tokens_per_s"], ratios["gap_p99_ms"]) == (2, 2, 1)


def test_one_failure_in_any_round_on_either_side_withholds_the_ratios():
    failing = rounds(1, 1) + rounds(1, failures=[Failure("HTTP 429", "")])
    assert compare({"a": failing, "b": rounds(1)})["b"]["ratios"] is None
    rows = compare({"a": rounds(1), "b": failing, "c": rounds(1)})
    assert rows["b"]["ratios"] is None and rows["c"]["ratios"]


def test_a_stream_reads_the_same_at_every_split():
    thought = event(choices=[{"delta": {"reasoning_content": "hm"}}])
    data = b": ping\n\n" + text("") + thought + text("a") + text("b") + ending(3)
    data = data.replace(b"\n", b"\r\n").replace(b"data: ", b"data:", 3)
    for cut in range(len(data)):
        stream = Stream()
        stream.feed(data[:cut], 0)
        stream.feed(data[cut:], 0)
        stream.check(3, None)
        assert (stream.pieces, len(stream.times), stream.done) == (["a", "b"], 3, True)


@pytest.mark.parametrize(
    "change", [{"extra": 1}, {"month_of_action": "May"}, {"needs_follow_up_visit": 1}]
)
def test_json_is_checked_against_the_schema(change):
    valid = {name: rule.get("enum", [True])[0] for name, rule in REPORT["properties"].items()}
    usage = {"completion_tokens": 9}
    Stream(pieces=[json.dumps(valid)], usage=usage).check(256, REPORT)
    with pytest.raises(BadReplyError, match="outside the schema"):
        Stream(pieces=[json.dumps(valid | change)], usage=usage).check(256, REPORT)
