"""These fork, so test_compiler.py runs them in a process that has not started gRPC."""

import asyncio
import os
import signal
import time

import psutil
import pytest

from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.grammar.interface import Compiled
from splitserve.grammar.sandbox import Allowance
from splitserve.request import Grammar, GrammarPart
from tests.support.servers import wait_until


class Faulty:
    """A library that misbehaves as its grammar's rules say."""

    def __init__(self):
        self.loaded = []

    def compile(self, grammar):
        while grammar.rules == "hang":
            pass
        if grammar.rules == "block":
            time.sleep(100)
        if grammar.rules == "crash":
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGSEGV)
        return str(len(bytearray(1 << 30))) if grammar.rules == "swell" else grammar.rules

    def load(self, compiled):
        self.loaded.append(compiled)
        return Compiled(lambda: compiled, 100)


def grammar(rules):
    return Grammar(rules, (GrammarPart("regex", "", "regex"),))


@pytest.fixture
def library():
    return Faulty()


@pytest.fixture
def compiler(library):
    before = set(psutil.Process().children())
    compiler = GrammarCompiler({"xgrammar": library}, Allowance(1, 64 << 20), cache_bytes=250)
    (compiler.host,) = set(psutil.Process().children()) - before
    yield compiler
    if compiler.host.is_running():
        compiler.host.kill()
    compiler.host.wait()


@pytest.mark.parametrize("fault", ["hang", "crash", "swell"])
def test_a_compile_that_goes_wrong_costs_one_request(compiler, fault):
    async def scenario():
        both = compiler.get(grammar(fault)), compiler.get(grammar("a"))
        return await asyncio.gather(*both, return_exceptions=True)

    failure, sound = asyncio.run(scenario())
    assert isinstance(failure, InvalidRequestError)
    assert (failure.field, sound.new_matcher()) == ("regex", "a")
    time.sleep(0.1)
    assert not compiler.host.children()


def test_a_compile_that_nobody_waits_for_is_killed(compiler):
    async def scenario():
        waiting = asyncio.create_task(compiler.get(grammar("block")))
        await asyncio.to_thread(wait_until, compiler.host.children, 5)
        waiting.cancel()
        await asyncio.to_thread(wait_until, lambda: not compiler.host.children(), 5)

    asyncio.run(scenario())


def test_the_cache_is_shared_and_bounded(compiler, library):
    async def scenario():
        await asyncio.gather(*(compiler.get(grammar("a")) for _ in range(5)))
        for rules in "bacab":
            await compiler.get(grammar(rules))

    asyncio.run(scenario())
    assert library.loaded == list("abcb")


def test_the_worker_learns_that_its_host_has_died(compiler):
    compiler.host.kill()
    with pytest.raises(SplitserveError, match="has died"):
        asyncio.run(compiler.sandbox.watch())
