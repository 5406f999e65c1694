"""Fuzzes the files of `splitserve batch`: each request gets one result, and no data is lost.

An input is the file of requests and the results of an earlier run, separated by `|`. In the
results, `@0` to `@3` stand for the ids of the first requests, which are hashes.
"""

import codecs
import json
import tempfile
from pathlib import Path
from unittest import mock

import orjson

from splitserve.cli.batch_files import open_results, read_requests
from splitserve.errors import StartupError

_REQUEST = b'{"custom_id":"%b","method":"POST","url":"/v1/completions","body":{"model":"m"}}\n'
_ANSWER = b'{"id":"@0","custom_id":"a","response":{"status_code":200},"error":null}\n'
_ERROR = b'{"id":"@1","custom_id":"b","response":null,"error":{"code":"c"}}\n'
_REQUESTS = _REQUEST % b"a" + _REQUEST % b"b"
SEEDS = [
    _REQUESTS + b"[\n|" + _ANSWER + _ERROR + _ANSWER[:30],
    _REQUESTS.decode().encode("utf-16"),
    _REQUESTS.replace(b'"m"', b"[" * 250 + b"]" * 250),
]
WORDS = b'| @0 @2 null "stream":true, "error": "response": 1e999 \\ud800 \\u0000 [[ ]]'.split()
WORDS += [b"\r\n", codecs.BOM_UTF8, codecs.BOM_UTF16_BE, b'{"id":"batch_req_']


def run_batch(folder):
    """Answer what a batch would send, and return the requests and how many were sent."""
    requests = read_requests(folder / "in")
    num_sent = 0
    with open_results(folder / "out", folder / "in", requests) as results:
        for request in requests:
            if request.problem:
                results.add_error(request, code="invalid_request", message=request.problem)
            elif request.id not in results.answers:
                orjson.dumps(request.body)
                results.add_answer(request, {"status_code": 200})
                num_sent += 1
        results.finish()
    assert len(results.answers) + len(results.errors) == len(requests)
    return requests, num_sent


def json_objects(content):
    for line in content.splitlines():
        try:
            value = orjson.loads(line)
        except ValueError:
            continue
        if isinstance(value, dict):
            yield value


def check(data):
    input_bytes, _, earlier = data.partition(b"|")
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync"):
        folder = Path(name)
        output = folder / "out"
        (folder / "in").write_bytes(input_bytes)
        try:
            for number, request in enumerate(read_requests(folder / "in")[:4]):
                earlier = earlier.replace(b"@%d" % number, request.id.encode())
            output.write_bytes(earlier)
            requests, _ = run_batch(folder)
        except StartupError:
            assert not output.exists() or output.read_bytes() == earlier
            return
        written = output.read_bytes()
        results = [json.loads(line) for line in written.splitlines()]
        assert len(results) == len(requests)
        for request, result in zip(requests, results, strict=True):
            assert (result["id"], result["custom_id"]) == (request.id, request.custom_id)
            assert result["error"] if request.problem else isinstance(result["response"], dict)
        kept_ids = [result["id"] for result in results if not result["error"]]
        for result in json_objects(earlier):
            assert result.get("error") or result.get("id") in kept_ids, "a whole line was lost"
        assert run_batch(folder) == (requests, 0)
        assert output.read_bytes() == written
