"""The built-in workloads, random arrivals, and traces."""

import hashlib
import json
from itertools import pairwise
from statistics import mean, stdev

import pytest

from splitserve.bench import trace, workloads
from splitserve.errors import StartupError

ROWS = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 200, "hash_ids": [0, 1, 2]},
    {"timestamp": 7000, "input_length": 1024, "output_length": 3, "hash_ids": [0, 3]},
    {"timestamp": 6000, "input_length": 1536, "output_length": 0, "hash_ids": [0, 1, 2]},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "trace").write_bytes(data)
        return trace.read(tmp_path / "trace")

    return read


@pytest.mark.parametrize(
    ("name", "requests", "clients", "digest"),
    [
        ("single", 3, [1], "1b67b01c"),
        ("batch", 32, [16], "259a4dda"),
        ("docqa", 48, [16], "71ad49ff"),
        ("chat", 32, [8], "7d9a8e45"),
        ("extract", 32, [8], "47f4a25e"),
        ("mixed", 7, [4, 1], "e84a3454"),
        ("copy", 3, [1], "575ca461"),
        ("json", 8, [1], "215b2148"),
    ],
)
def test_a_workload_never_changes(name, requests, clients, digest):
    load = workloads.closed_loop(name)
    groups = load.make("seed")
    assert (load.num_requests, [group.count for group in groups]) == (requests, clients)
    sent = [
        (chat.system, chat.turns, chat.max_tokens)
        for group in groups
        for chat in group.conversations
    ]
    assert hashlib.sha256(repr(sent).encode()).hexdigest()[:8] == digest
    assert groups != load.make("another")


@pytest.mark.parametrize(("name", "turns"), [("single", 1), ("chat", 4)])
def test_poisson_arrivals_have_the_rate_and_fresh_prompts(name, turns):
    load = workloads.poisson(name, rate=20, requests=4001)
    timed = list(load.make("seed").timed)
    assert timed == list(load.make("seed").timed)
    assert len({turn for _, chat in timed for turn in chat.turns}) == 4001
    gaps = [b - a for (a, _), (b, _) in pairwise(timed)]
    assert [mean(gaps), stdev(gaps)] == pytest.approx([turns / 20] * 2, rel=0.15)


def test_a_trace_is_scaled_and_equal_ids_are_equal_text(read):
    load = trace.replay(read(LINES.encode()), time_scale=3, length_scale=0.125)
    timed = list(load.make("seed").timed)
    assert [(second, chat.max_tokens) for second, chat in timed] == [(0, 25), (3, 1), (6, 1)]
    first, longer, branch = (chat.turns[0].split() for _, chat in timed)
    assert [len(first), len(longer), len(branch)] == [138, 192, 128]
    assert longer[:138] == first
    assert branch[:64] == first[:64] and branch[64:] != first[64:128]
    assert timed != list(load.make("another").timed)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        ("\n" + LINES.replace("\n", "\n \n")).encode(),
        LINES.replace("200", "200.0").strip().encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank", "float"],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, data):
    assert read(data) == read(LINES.encode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1', "not a JSON object"),
        ('{"timestamp": 1}', "input_length is missing"),
        (json.dumps(ROWS[0] | {"timestamp": float("nan")}), "timestamp is NaN"),
        (json.dumps(ROWS[0] | {"output_length": -1}), "output_length is -1"),
        (json.dumps(ROWS[0] | {"hash_ids": [0, 1]}), "needs 3 hash_ids"),
        (json.dumps(ROWS[0] | {"hash_ids": [0, 1, None]}), "a hash id is null"),
    ],
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(StartupError, match=f"line 5: .*{cause}"):
        read(f"{LINES}\n{line}".encode())
