"""Workers of several ranks, each a real process."""

import signal
from contextlib import ExitStack

import psutil
import pytest

from splitserve.rpc import network
from tests.support.checkpoints import logprob_error, save_tiny
from tests.support.prompts import answer
from tests.support.servers import Process, Server, at_once, is_gone, wait_until

EXACT = "--kv-cache-dtype", "float32", "--chunked-prefill-size", 40
SAMPLED = {"max_tokens": 12, "seed": 1, "ignore_eos": True}


def check_against_transformers(server, folder, moved=True):
    prompts = [[3 + (7 * n + start) % 250 for n in range(40 + start)] for start in (0, 21, 59)]

    def ask(prompt, **options):
        return server.client.generate(prompt, **SAMPLED | options)

    together = at_once(ask, prompts)
    for prompt, reply in zip(prompts, together, strict=True):
        assert reply.finish.trace.transferred == (len(prompt) - 1) * moved
        assert logprob_error(folder, prompt, reply) < 1e-3
    assert logprob_error(folder, prompts[2], ask(prompts[2], echo=True, cache_salt="echo")) < 1e-3
    assert answer(ask(prompts[1], cache_salt="alone")) == answer(together[1])
    # The next turn takes the answer's pages back, from decode's ranks to prefill's.
    turn = [*prompts[1], *together[1].token_ids, *range(5, 30)]
    again = ask(turn)
    assert again.finish.trace.cached == 64 and logprob_error(folder, turn, again) < 1e-3
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("llama", {}, "--prefill-tp-size 2"),
        ("qwen3", {"num_key_value_heads": 1}, "--decode-tp-size 2 --speculative-algorithm NGRAM"),
        ("qwen2", {}, "--pp-size 2"),
        ("mixtral", {}, "--ep-size 2"),
        ("qwen3_moe", {}, "--prefill-tp-size 2 --prefill-pp-size 2 --speculative-algorithm NGRAM"),
    ],
)
def test_logprobs_match_transformers(family, changes, flags, tmp_path):
    with Server(save_tiny(family, tmp_path, **changes), *EXACT, *flags.split()) as server:
        check_against_transformers(server, tmp_path)
        assert server.client.generate("a", regex="[a-c]xyz", seed=1).text.endswith("xyz")


def test_three_ranks_serve_smollm2(smol):
    with Server(smol, *EXACT, "--prefill", 0, "--tp-size", 3) as server:
        prompt = server.client.tokenize("The three primary colours are red, yellow and")
        assert (
            logprob_error(smol, prompt, server.client.generate(prompt, echo=True, **SAMPLED)) < 1e-3
        )


def test_a_dead_rank_takes_its_worker_down_and_its_requests_fail_over(tiny):
    """One of the workers spans two machines, which here are two commands."""
    with ExitStack() as stack:
        meeting = stack.enter_context(network.bind("127.0.0.1", 0, "")).getsockname()
        common = "decode", "--model", tiny, "--port", 0, "--tp-size", 2
        spanning = *common, "--nnodes", 2, "--dist-init-addr", network.address(*meeting)
        commands = common, (*spanning, "--node-rank", 0), (*spanning, "--node-rank", 1)
        local, first, second = (stack.enter_context(Process(*each)) for each in commands)
        addresses = [each.wait_for(r"ready on (\S+),")[1] for each in (local, first)]
        server = stack.enter_context(Server(tiny, "--decode-workers", *addresses, role="gateway"))
        options = SAMPLED | {"max_tokens": 200}
        expected = server.client.generate([5], **options).token_ids
        (follower,) = (
            child
            for child in psutil.Process(local.popen.pid).children()
            if "--rank=1" in child.cmdline()
        )
        streams = [server.client.stream([5], **options) for _ in range(2)]
        tokens = [next(stream).token_ids for stream in streams]
        assert all(worker["load"]["running"] for worker in server.workers())
        follower.send_signal(signal.SIGKILL)
        for begun, stream in zip(tokens, streams, strict=True):
            assert begun + sum((chunk.token_ids for chunk in stream), ()) == expected
        assert server.metric("splitserve_failovers_total", cause="lost") == 1
        assert local.popen.wait(10) == 1 and "rank 1: " in local.log and is_gone(follower)

        second.popen.kill()  # An idle worker notices too.
        assert first.popen.wait(10) == 1 and "rank 1 does not answer" in first.log
        wait_until(lambda: not server.workers(), 10)
        assert "Traceback" not in local.log + first.log
