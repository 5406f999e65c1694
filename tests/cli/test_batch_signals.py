"""How `splitserve batch` reacts to SIGTERM."""

import asyncio
import json
import signal

import pytest

from splitserve.cli import batch, flags


def test_sigterm_cancels_the_requests_and_raises_nothing_inside_their_tasks(monkeypatch, tmp_path):
    seen = []

    async def send_all(self, requests, concurrency):
        try:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.Event().wait()
        except BaseException as error:
            seen.append(type(error))
            raise

    request = {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": "a"},
    }
    (tmp_path / "in").write_text(json.dumps(request))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch._Sender, "send_all", send_all)
    monkeypatch.setattr(
        "sys.argv", ["splitserve", "batch", "in", "out", "--url", "http://127.0.0.1:1"]
    )
    args = flags.parse()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(KeyboardInterrupt):
            batch.batch(args)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert seen == [asyncio.CancelledError]
