"""Which lines of an earlier result file a batch trusts, and which models it would start."""

import json
import sys

import pytest

from splitserve.cli import batch
from splitserve.cli.batch_files import open_results, read_requests
from splitserve.cli.flags.parser import parse
from splitserve.errors import StartupError


def write_requests(path, *bodies):
    lines = (
        json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body})
        for number, body in enumerate(bodies)
    )
    path.write_text("\n".join(lines))
    return read_requests(path)


DAMAGE = {
    "of an invalid request": lambda line, invalid: line | {"id": invalid.id, "custom_id": "1"},
    "of another custom_id": lambda line, _: line | {"custom_id": "1"},
    "without a response": lambda line, _: line | {"response": None},
    "whole, but without its error": lambda line, _: {"id": line["id"], "response": {}},
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_answer_is_neither_trusted_nor_overwritten(name, tmp_path):
    requests = write_requests(tmp_path / "in", {}, "no object")
    valid, invalid = requests
    answer = json.loads(valid.result_line(response={"status_code": 200}, error=None))
    content = json.dumps(DAMAGE[name](answer, invalid), separators=(",", ":"))
    (tmp_path / "out").write_text(content)
    with (
        pytest.raises(StartupError, match=r"result 1 .* is not of this input"),
        open_results(tmp_path / "out", tmp_path / "in", requests),
    ):
        pass
    assert (tmp_path / "out").read_text() == content


def test_a_model_that_is_no_name_is_not_started(tmp_path, monkeypatch):
    def start(flags):
        raise StartupError(flags[0])

    requests = write_requests(tmp_path / "in", {"model": "a\0"}, {"model": [1]}, {"model": "good"})
    monkeypatch.setattr(batch, "LocalServer", start)
    monkeypatch.setattr(sys, "argv", ["splitserve", "batch", "in", "out"])
    with (
        pytest.raises(StartupError, match="--model=good"),
        batch._find_or_start_server(parse(), requests),
    ):
        pass
