"""Pools of 8 pages, host memory for 16, and documents of 5."""

import signal

from tests.support.prompts import answer
from tests.support.servers import Server, wait_until
from tests.support.valkey import valkey

FLAGS = "--max-total-tokens", 128, "--enable-hierarchical-cache", "--poison-freed-pages"


def ask(server, document, salt=None):
    prompt = range(1000 + 100 * document, 1000 + 100 * document + 83)
    reply = server.client.generate(prompt, max_tokens=3, seed=1, cache_salt=salt)
    trace = reply.finish.trace
    return answer(reply), (trace.cached, trace.cached_host, trace.cached_storage)


def test_pages_come_back_from_host_memory_and_a_folder_also_after_a_restart(smol, tmp_path):
    def pages():
        return sorted(tmp_path.glob("*/*.page"), key=lambda path: path.stat().st_mtime_ns)

    flags = *FLAGS, "--hicache-storage", tmp_path
    with Server(smol, *flags) as server:
        cold = [ask(server, document) for document in range(16)]  # Ten times the pool.
        assert {sources for _, sources in cold} == {(0, 0, 0)}
        assert ask(server, 13) == (cold[13][0], (80, 80, 0))
        assert ask(server, 0) == (cold[0][0], (80, 0, 80))
        assert ask(server, 0)[1] == (80, 0, 0)
        assert [ask(server, n, salt="other")[1] for n in (13, 1)] == [(0, 0, 0)] * 2
        assert server.metric("splitserve_worker_prompt_tokens_total", source="storage") == 80
        server.wait_until_idle()
        server.popen.terminate()
        assert server.popen.wait() == 0
    assert len(pages()) == 18 * 5 + 1  # With the page that the folder is timed with.
    with Server(smol, *flags, "--prefill", 0) as server:
        assert ask(server, 2) == (cold[2][0], (80, 0, 80))
        for path in pages():
            path.write_bytes(path.read_bytes()[:-1000])
        assert ask(server, 3) == (cold[3][0], (0, 0, 0))
        assert "has a damaged page" in server.log


def test_workers_share_pages_through_valkey_and_outlive_it(smol, tmp_path):
    """The second has two stages, each with tiers of its own."""
    with valkey(tmp_path) as store:
        flags = *FLAGS, "--hicache-storage", store.url, "--prefill", 0, "--pp-size", 2
        with Server(smol, *flags, "--dp-size", 2) as server:
            cold = [ask(server, document)[0] for document in range(2)]
            totals = [worker["totals"]["computed_tokens"] for worker in server.workers()]
            assert totals == [83, 83]

            def from_the_store(document):
                server.wait_until_idle()
                server.http.post("/flush_cache")
                return ask(server, document)

            def each_has_loaded_it():
                assert from_the_store(0) == (cold[0], (80, 0, 80))
                return all(worker["totals"]["storage_tokens"] for worker in server.workers())

            # After a pause the gateway no longer counts on a worker's cache, and takes the other.
            wait_until(each_has_loaded_it, 20, pause=1.2)
            assert ask(server, 1, salt="other")[1] == (0, 0, 0)
            for fault in (signal.SIGSTOP, signal.SIGKILL):
                store.popen.send_signal(fault)
                assert from_the_store(1) == (cold[1], (0, 0, 0))
            assert "cannot be read" in server.log and "hunter2" not in server.log
