"""Fills a storage folder through a real server, and reads it. Only public interfaces are used."""

import contextlib
import hashlib
import json
import struct
from pathlib import Path

from tests.release.pins.cases import ADAPTER_NAME, PROMPT
from tests.release.processes import http_client, reserve_port, wait_until_ready
from tests.support.servers import Process

RECORDED = Path(__file__).with_name("recorded.json")

# A page's file, as docs/tiered-cache.md describes it. Of the header, only two sizes are needed.
_HEADER = struct.Struct("<12xIQ32x")
_TIMING_PAGE = "0" * 32  # A worker times its store with a page of this hash.


def store_with_server(case, folder, **options):
    """Have `splitserve serve` store the prompt's pages. The options go to `Process`."""
    model, flags = case.prepare(folder)
    request = {"prompt": PROMPT, "max_tokens": 1}
    if case.adapter:
        request["model"] = ADAPTER_NAME
    with contextlib.ExitStack() as stack:
        port = reserve_port(stack)
        flags += ["--model", model, "--prefill", 0]
        flags += ["--port", port, "--grpc-port", reserve_port(stack)]
        server = stack.enter_context(Process("serve", *flags, **options))
        http = stack.enter_context(http_client(port))
        wait_until_ready(server, http)
        http.post("/v1/completions", json=request).raise_for_status()
        server.popen.terminate()  # A worker finishes writing its pages before it exits.
        assert server.popen.wait() == 0


def read_store(folder):
    """Return, for each rank, its fingerprint and the SHA-256 of each page's bytes by file name."""
    ranks = {}
    for path in sorted(folder.glob("*/*.page")):
        if path.name.startswith(_TIMING_PAGE):
            continue
        record = path.read_bytes()
        fingerprint_size, content_size = _HEADER.unpack_from(record)
        body = record[_HEADER.size :]
        fingerprint = body[:fingerprint_size]
        content = body[fingerprint_size:][:content_size]
        rank = ranks.setdefault(fingerprint, {"fingerprint": json.loads(fingerprint), "pages": {}})
        rank["pages"][str(path.relative_to(folder))] = hashlib.sha256(content).hexdigest()
    return [ranks[fingerprint] for fingerprint in sorted(ranks)]
