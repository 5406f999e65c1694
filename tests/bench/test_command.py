"""The whole `splitserve bench` command, against servers that fail."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest
import uvloop

from splitserve.bench import connection, driver
from splitserve.bench.load import Arrivals, Conversation
from splitserve.bench.target import Target, parse_targets
from splitserve.cli import flags
from splitserve.cli.bench import bench
from splitserve.errors import SplitserveError, StartupError
from tests.support.faulty import Faulty, ending, event, text
from tests.support.servers import Process, wait_until


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("SPLITSERVE_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


def run(line):
    bench(flags.build_parser().parse_args(["bench", *line.split()]))


def saved():
    with open("out.json") as file:
        return json.load(file)


def test_servers_get_the_same_prompts_and_rounds_get_fresh_ones(capsys):
    with Faulty() as a, Faulty() as b:
        run(f"a={a.url} b={b.url}/v1/ --workload single --rounds 2 --model mine")
    assert a.bodies == b.bodies
    assert len({body["messages"][0]["content"] for body in a.bodies}) == 6
    assert {body["model"] for body in a.bodies} == {"mine"}
    assert "x)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "cause", "example"),
    [
        ((b'{"error": {"message": "full"}}', 429), "HTTP 429", "full"),
        ((b"<html>", 502), "HTTP 502", "Bad Gateway"),
        ((text("a"), 200, 99), "broken stream", "not completed"),
        ((text("a"),), "broken stream", "no [DONE]"),
        ((text("a") + b"data: [DONE]\n\n",), "no usage", "include_usage"),
        ((text("a") + event(error={"message": "died"}),), "error in the stream", "died"),
        ((b"data: {oops\n\n" + ending(128),), "malformed event", "oops"),
        ((text("a") + ending(127),), "wrong length", "127"),
    ],
)
def test_a_failure_is_counted_with_its_cause_and_no_ratio(answer, cause, example, capsys):
    with (
        Faulty() as good,
        Faulty(lambda handler, number: number == 2 and handler.answer(*answer)) as bad,
        pytest.raises(SplitserveError, match="1 of the requests failed"),
    ):
        run(f"good={good.url} bad={bad.url} --workload single --rounds 1 --json out.json")
    row = saved()["workloads"]["single"]["bad"]
    shown = capsys.readouterr().out
    assert (row["succeeded"], row["failed"], row["ratios"]) == (2, 1, None)
    assert example in row["failures"][0]["example"]
    assert f"bad: 1 failed: {cause}" in shown and "x)" not in shown


def test_a_server_that_always_fails_is_still_shown_and_drawn(tmp_path):
    with Faulty() as server, pytest.raises(SplitserveError):
        run(f"a={server.url} --workload json --rounds 1 --json out.json --plot out.svg")
    row = saved()["workloads"]["json"]["a"]
    assert row["failures"] == [{"cause": "invalid JSON", "count": 8, "example": "'ab'"}]
    assert row["medians"]["first_token_p50_ms"] is None
    assert "(8 failed)" in (tmp_path / "out.svg").read_text()


def test_a_conversation_carries_its_replies_and_counts_the_turns_it_loses():
    with (
        Faulty(lambda handler, number: number == 2 and handler.answer(b"", 503)) as server,
        pytest.raises(SplitserveError, match="3 of the requests"),
    ):
        run(f"{server.url} --workload chat --rate 1 --requests 4 --rounds 1")
    assert len(server.bodies) == 2
    assert server.bodies[1]["messages"][2] == {"role": "assistant", "content": "ab"}


def test_arrivals_do_not_wait_for_replies():
    everyone = threading.Barrier(110, timeout=60)  # More than aiohttp's default limit.
    with Faulty(lambda handler, number: everyone.wait() < 0) as server:
        run(f"{server.url} --workload single --rate 10000 --requests 110 --rounds 1")
    assert len(server.bodies) == 110


def play(server, second):
    arrivals = Arrivals([(second, Conversation(turns=("Hi",), max_tokens=2))])
    return uvloop.run(driver.play(Target("a", f"{server.url}/v1"), arrivals, lambda: None))


def test_latency_counts_from_the_schedule():
    with Faulty() as server:
        played = play(server, second=-1000)
    assert played.replies[0].times[0] >= played.late_s >= 1000


def test_a_silent_server_is_a_failure(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_S", 0.1)
    over = threading.Event()
    with Faulty(lambda handler, number: over.wait(60)) as server:
        played = play(server, second=0)
        over.set()
    assert played.failures[-1].cause == "timeout"


@pytest.mark.parametrize("source", ["--api-key", "SPLITSERVE_API_KEY", "OPENAI_API_KEY"])
def test_the_key_is_sent_and_never_shown(source, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "outranked")
    flag = ""
    if source == "--api-key":
        flag = "--api-key s3cret"
    else:
        monkeypatch.setenv(source, "s3cret")

    def quote(handler, number):
        return number == 1 and handler.answer(b'{"error": "s3cret is over its quota"}', 429)

    with Faulty(quote, key="s3cret") as server, pytest.raises(SplitserveError, match="1 of"):
        run(f"{server.url} --workload single --rounds 1 --json out.json {flag}")
    everything = json.dumps(saved()) + capsys.readouterr().out
    assert "[key] is over" in everything and "s3cret" not in everything


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--workload single,nope", "'nope' is not one of single, "),
        ("--trace none.jsonl", "none.jsonl: No such file"),
        ("--trace /dev/null", "has no requests"),
        ("--trace x --rate 1", "drop --workload and --rate"),
        ("--time-scale 0", "need --trace"),
        ("--requests 5", "needs --rate or --trace"),
        ("--json none/out.json", "cannot be written: No such file"),
        ("--json .", "cannot be written: Is a directory"),
        ("--json a.png --plot ./a.png", "the same file"),
        ("--plot out.txt", "must end in"),
        ("--json out.json --plot out.png", r"splitserve\[plot\]"),
        ("--api-key other", r"HTTP 401: Bearer \[key\] is wrong \(see --api-key\)"),
        ("b={closed} --api-key key", "models: cannot connect"),
        ("b={closed} --api-key key --model m", "completions: cannot connect"),
        ("{url}/nope --api-key key", "nope/v1/models: HTTP 404"),
        ("{url}/v1", "two servers are named"),
        ("batch", "'batch' is not a server"),
        ("http://user:word@127.0.0.1:1", "a key goes in --api-key"),
    ],
)
def test_bad_input_is_refused_before_any_load(line, cause, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with Faulty(key="key") as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = line.format(url=server.url, closed=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StartupError, match=cause):
            run(f"{server.url} {line}")
    assert not server.bodies and not list(tmp_path.iterdir())


def test_the_default_is_the_local_server():
    (target,) = parse_targets(flags.build_parser().parse_args(["bench"]).servers, None, None)
    assert target.url == "http://127.0.0.1:30000/v1"


def test_results_that_can_no_longer_be_written_are_printed(tmp_path, capsys):
    (tmp_path / "gone").mkdir()
    with (
        Faulty(lambda handler, number: shutil.rmtree("gone", ignore_errors=True)) as server,
        pytest.raises(StartupError, match="on standard output"),
    ):
        run(f"{server.url} --workload single --json gone/out.json")
    shown = capsys.readouterr().out
    assert json.loads(shown[shown.index("{") :])["complete"]


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_finished_rounds_outlive_the_command(signal_number, status, request, tmp_path):
    over = threading.Event()
    line = "--workload", "single", "--json", tmp_path / "out.json"
    with (
        Faulty(lambda handler, number: number > 3 and over.wait(60)) as server,
        Process("bench", f"a={server.url}", *line, cwd=request.config.rootpath) as process,
    ):
        wait_until(lambda: len(server.bodies) == 4, 60)
        process.popen.send_signal(signal_number)
        assert process.popen.wait(60) == status
        assert "Traceback" not in process.log
        over.set()
    assert not saved()["complete"]
    assert saved()["workloads"]["single"]["a"]["succeeded"] == 3


def test_imports_are_light(request):
    code = (
        "import sys, splitserve.cli.commands; assert 'aiohttp' not in sys.modules;"
        " import splitserve.cli.bench; assert not {'torch', 'matplotlib'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)
