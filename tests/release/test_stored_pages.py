"""Files that the release wrote are still found and used. Never regenerate the samples."""

import contextlib
import shutil
import subprocess
from pathlib import Path

from tests.release.pins.in_process import needs_fma
from tests.release.processes import reserve_port
from tests.support.servers import COMMAND, Process, Server, wait_until

PAGES = Path(__file__).parents[1] / "transfer" / "stored"
BATCH = Path(__file__).with_name("batch")


@contextlib.contextmanager
def split_server(model, store):
    """Run a gateway, a prefill worker and a decode worker, on a model that has no tokenizer."""
    worker_flags = ["--model", model, "--threads", 1, "--max-total-tokens", 128]
    worker_flags += ["--enable-hierarchical-cache", "--hicache-storage", store]
    # A worker reads a page only if that is quicker than computing it. For a tiny model, that is
    # certain only if it computes one token at a time.
    worker_flags += ["--chunked-prefill-size", 1]
    # A gateway reads no weights. With this format it also does without a tokenizer.
    gateway_flags = ["--load-format", "dummy"]
    with contextlib.ExitStack() as stack:
        workers = []
        for role in ("prefill", "decode"):
            port = reserve_port(stack)
            workers.append(stack.enter_context(Process(role, "--port", port, *worker_flags)))
            gateway_flags += [f"--{role}-workers", f"127.0.0.1:{port}"]
        server = stack.enter_context(Server(model, *gateway_flags, role="gateway"))

        def both_are_up():
            for worker in workers:
                assert worker.popen.poll() is None, worker.log
            return len(server.workers()) == 2

        wait_until(both_are_up, seconds=240, pause=0.2)
        yield server


@needs_fma
def test_a_split_server_finds_the_stored_pages(tmp_path):
    store = shutil.copytree(PAGES / "1", tmp_path / "pages")
    prompt = [*range(32), 7]  # The sample holds its two whole pages, under "a salt".
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with split_server(PAGES / "model", store) as server:
        stored = server.client.generate(prompt, cache_salt="a salt", **options)
        computed = server.client.generate(prompt, cache_salt="another salt", **options)

    assert stored.finish.trace.cached_storage == 32
    assert computed.finish.trace.cached_storage == 0
    assert len(stored.tokens) == 4
    assert stored.tokens == computed.tokens


def test_resuming_a_finished_batch_keeps_its_results_and_sends_nothing(tmp_path):
    results = shutil.copy(BATCH / "results.jsonl", tmp_path)
    # With any request left to send, the command would load this model, and fail.
    absent_model = tmp_path / "absent"
    command = [*COMMAND, "batch", BATCH / "requests.jsonl", results, "--model", absent_model]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "2 answered, 1 failed" in done.stderr
    assert Path(results).read_bytes() == (BATCH / "results.jsonl").read_bytes()
