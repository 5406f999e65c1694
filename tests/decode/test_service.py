"""The Decode service shares a worker among API calls, and builds a large call bit by bit."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.decode.service import DecodeService
from splitserve.engine.scheduling.job_queue import MAX_CANDIDATES
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.errors import InvalidRequestError, SplitserveError, UnavailableError
from splitserve.grammar.interface import Compiled
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Grammar, Request, Scoring
from splitserve.rpc import wire
from splitserve.rpc.responses import ResponseReader
from tests.support.checkpoints import save_tiny
from tests.support.kernels import GREEDY
from tests.support.servers import until

MAX_RUNNING = 4
WINDOW = MAX_RUNNING + MAX_CANDIDATES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 16)
    return load_model(WorkerConfig(str(folder), max_running_requests=MAX_RUNNING))


def request(prompt=(1, 2, 3), max_tokens=2, seed=0, **fields):
    params = replace(GREEDY, max_tokens=max_tokens, temperature=1.0, seed=seed)
    return Request(prompt=prompt, namespace=b"", params=params, **fields)


class Gateway:
    """The gateway's end of a Generate stream, with no network in between."""

    def __init__(self, engine):
        self.engine = engine
        self.messages = asyncio.Queue()
        self.events = {}  # by branch id
        self.ended = []  # branch ids, in order
        self.engine_task = None
        self.responses = ResponseReader()
        self.num_plain_tokens = 0

    def start_engine(self):
        self.engine_task = asyncio.create_task(self.engine.run())

    def encode(self, requests, job=0):
        branches = dict(enumerate(requests, start=len(self.events)))
        self.events |= {branch_id: [] for branch_id in branches}
        submit = wire.encode_requests(branches)
        submit.job = job
        submit.reads_plain_tokens = True
        for branch_id in branches:
            self.responses.open(branch_id)
        return submit

    def send(self, submit):
        self.messages.put_nowait(pb.GenerateRequest(submit=submit))
        return [branch.id for branch in submit.branches]

    def submit(self, requests, job=0):
        return self.send(self.encode(requests, job))

    def cancel(self, branch_ids):
        for branch_id in branch_ids:
            self.messages.put_nowait(pb.GenerateRequest(cancel=pb.Cancel(id=branch_id)))

    async def results(self, branch_ids):
        await until(lambda: set(branch_ids) <= set(self.ended))
        return [self.events[branch_id] for branch_id in branch_ids]

    async def outgoing(self):
        while True:
            yield await self.messages.get()

    async def read(self, responses):
        async for response in responses:
            self.num_plain_tokens += len(response.plain_tokens.ids)
            for branch_id, event in self.responses.read(response):
                self.events[branch_id].append(event)
                if isinstance(event, SplitserveError) or event.finish:
                    self.ended.append(branch_id)


@asynccontextmanager
async def connected(model, grammars=None):
    gateway = Gateway(model.create_engine(decode_policy(model.config, arrival_order)))
    responses = DecodeService(gateway.engine, grammars).Generate(gateway.outgoing(), None)
    reader = asyncio.create_task(gateway.read(responses))
    try:
        yield gateway
    finally:
        reader.cancel()
        if gateway.engine_task:
            gateway.engine_task.cancel()


def answer(tokens):
    return [(token.id, token.logprob) for token in tokens]


def test_tokens_come_in_columns_only_to_a_gateway_that_reads_them(model):
    async def generate(reads_plain_tokens):
        async with connected(model) as gateway:
            gateway.start_engine()
            submit = gateway.encode([request(max_tokens=12)])
            submit.reads_plain_tokens = reads_plain_tokens
            (tokens,) = await gateway.results(gateway.send(submit))
        decode_times = [token.full_trace.decode_ms for token in tokens]
        assert decode_times == sorted(set(decode_times))
        return answer(tokens), gateway.num_plain_tokens

    old_answer, num_plain_for_old = asyncio.run(generate(False))
    new_answer, num_plain_for_new = asyncio.run(generate(True))
    assert new_answer == old_answer
    assert num_plain_for_old == 0
    assert num_plain_for_new >= 9


def test_a_large_call_is_built_only_as_far_as_the_engine_can_use_it(model):
    prompt = tuple(range(256)) * 128

    async def scenario():
        async with connected(model) as gateway:
            submits = [gateway.encode([request(prompt)] * 512, job=7) for _ in range(2)]
            start_time = time.thread_time()
            branch_ids = [branch_id for submit in submits for branch_id in gateway.send(submit)]
            await until(lambda: len(gateway.engine.live()) == WINDOW + 2)  # and two reservations
            assert time.thread_time() - start_time < 0.8
            assert gateway.engine.load().waiting == 1024
            gateway.cancel(branch_ids)
            await until(lambda: not gateway.engine.live())

    asyncio.run(scenario())


def test_a_small_call_overtakes_a_large_one_and_changes_none_of_its_answers(model):
    choices = [request(max_tokens=20, seed=seed) for seed in range(2 * MAX_RUNNING)]

    async def scenario():
        async with connected(model) as gateway:
            large = [gateway.submit([choice], job=7)[0] for choice in choices]
            await until(lambda: gateway.engine.load().waiting == len(large))
            small = gateway.submit([request()], job=8)
            await until(lambda: gateway.engine.load().waiting == len(large) + 1)
            gateway.start_engine()
            shared = await gateway.results(large)
            assert gateway.ended[:1] == small
            alone = await gateway.results(gateway.submit(choices))
            assert list(map(answer, shared)) == list(map(answer, alone))

    asyncio.run(scenario())


def test_a_drain_lets_accepted_branches_finish_and_refuses_new_ones(model):
    async def scenario():
        async with connected(model) as gateway:
            accepted = gateway.submit([request(max_tokens=1)] * (WINDOW + 20))
            await until(gateway.engine.live)
            gateway.engine.draining = True
            ((refusal,),) = await gateway.results(gateway.submit([request()]))
            assert isinstance(refusal, UnavailableError)
            gateway.start_engine()
            assert all(token.finish for (token,) in await gateway.results(accepted))
            await until(lambda: not gateway.engine.live())

    asyncio.run(scenario())


def test_branches_that_are_not_built_yet_keep_their_adapter_and_fail_with_the_worker(model):
    class NeverCompiles:
        async def get(self, grammar):
            await asyncio.Future()

    async def scenario():
        async with connected(model, NeverCompiles()) as gateway:
            engine = gateway.engine
            gateway.start_engine()
            engine.adapters.add("a")
            branch_ids = gateway.submit([request(adapter="a", grammar=Grammar("", ()))])
            await until(engine.live)
            assert await engine.call(engine.scheduler.table.adapters_in_use) == {"a"}
            engine.fail_all()
            ((error,),) = await gateway.results(branch_ids)
            assert isinstance(error, UnavailableError)
            await until(lambda: not engine.live())
            assert not await engine.call(engine.scheduler.table.adapters_in_use)

    asyncio.run(scenario())


def test_a_call_compiles_one_grammar_at_a_time_and_has_one_budget_for_masks(model):
    class SlowMatcher:
        def __init__(self):
            start_time = time.thread_time()
            while time.thread_time() - start_time < 0.55:
                pass

    class Compiler:
        def __init__(self):
            self.started = []
            self.may_finish = asyncio.Event()

        async def get(self, grammar):
            self.started.append(grammar.rules)
            await self.may_finish.wait()
            return Compiled(new_matcher=SlowMatcher, size_bytes=0)

    async def scenario():
        compiler = Compiler()
        async with connected(model, compiler) as gateway:
            gateway.submit([request(grammar=Grammar("a", ()))], job=7)
            second = gateway.submit([request(grammar=Grammar("b", ()))], job=7)
            other = gateway.submit([request(grammar=Grammar("c", ()))], job=8)
            await until(lambda: "c" in compiler.started)
            assert compiler.started == ["a", "c"]
            gateway.cancel(other)
            await until(lambda: len(gateway.engine.live()) == 2)
            compiler.may_finish.set()
            ((error,),) = await gateway.results(second)
            assert "too ambiguous" in str(error)

    asyncio.run(scenario())


def test_many_prompt_logprobs_are_encoded_off_the_loop_and_stay_in_order(model, monkeypatch):
    prompt = tuple(range(200))
    scoring = Scoring(start=0, targets=prompt[1:], top_logprobs=2)
    encode_output = wire.encode_output
    has_finished = threading.Event()

    def encode_slowly(branch_id, event):
        if event.prompt_scores:
            assert has_finished.wait(30)
        return encode_output(branch_id, event)

    async def scenario():
        async with connected(model) as gateway:
            gateway.start_engine()
            (plain,) = await gateway.results(gateway.submit([request(prompt, max_tokens=5)]))
            monkeypatch.setattr(wire, "encode_output", encode_slowly)
            scored = gateway.submit([request(prompt, max_tokens=5, scoring=scoring)])
            await until(lambda: gateway.engine.scheduler.table.totals.generated_tokens == 10)
            await gateway.results(gateway.submit([request()]))
            assert gateway.events[scored[0]] == []
            has_finished.set()
            (tokens,) = await gateway.results(scored)
            assert answer(tokens) == answer(plain)
            assert tuple(score.token for score in tokens[0].prompt_scores) == scoring.targets

    asyncio.run(scenario())


def test_a_bad_submit_fails_alone(model):
    async def scenario():
        async with connected(model) as gateway:
            gateway.start_engine()
            gateway.send(pb.Submit())
            no_such_grammar = gateway.encode([request()])
            no_such_grammar.branches[0].grammar = 3
            ((error,),) = await gateway.results(gateway.send(no_such_grammar))
            assert "could not start" in str(error)
            bad_suffix = gateway.submit([request(max_tokens=9999), request((1, 2, 1 << 20))])
            for events in await gateway.results(bad_suffix):
                assert isinstance(events[-1], InvalidRequestError)
            (tokens,) = await gateway.results(gateway.submit([request()]))
            assert len(tokens) == 2
            await until(lambda: not gateway.engine.live())

    asyncio.run(scenario())
