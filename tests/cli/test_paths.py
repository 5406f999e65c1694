"""A path that the system cannot look up gives one line, whichever flag it came from."""

import pytest

from tests.support.servers import Process


@pytest.mark.parametrize(
    "line",
    [
        "serve --port 0 --model {path}",
        "batch {path} out --url http://127.0.0.1:1",
        "batch in {path} --url http://127.0.0.1:1",
        "bench http://127.0.0.1:1 --json {path}",
    ],
)
def test_a_path_that_is_too_long(line, tmp_path):
    (tmp_path / "in").write_text('{"custom_id": "a", "url": "/v1/completions", "body": {}}')
    with Process(*line.format(path="a" * 300).split(), cwd=tmp_path) as process:
        assert process.popen.wait(120) == 1
        (message,) = process.log.splitlines()
        assert "File name too long" in message
