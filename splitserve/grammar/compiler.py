"""From a request's grammar to matchers: choosing a library, compiling safely, and caching."""

import asyncio
from collections import Counter, OrderedDict
from functools import partial

from splitserve.errors import InvalidRequestError, first_line
from splitserve.grammar.interface import Backend, Compiled
from splitserve.grammar.llguidance_backend import LLGuidance, is_regular
from splitserve.grammar.sandbox import Allowance, ExceededError, Sandbox
from splitserve.grammar.xgrammar_backend import XGrammar
from splitserve.grammar.xgrammar_limits import is_slow_at
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import Grammar

_ALLOWANCE = Allowance(cpu_seconds=10, memory_bytes=1 << 30)
_CACHE_BYTES = 256 << 20
_AT_ONCE = 2


def backends(tokenizer: Tokenizer, vocabulary: int) -> dict[str, Backend]:
    """In order of preference."""
    token_bytes = [tokenizer.token_bytes(token) for token in range(vocabulary)]
    return {
        "xgrammar": XGrammar(token_bytes),
        "llguidance": LLGuidance(token_bytes, tokenizer.encode_fragment),
    }


def compile_with_first_able(able: dict[str, Backend], grammar: Grammar) -> tuple[str, str]:
    """The choice depends on the grammar alone, so a request resumes anywhere with equal masks."""
    names = [name for name in able if grammar.backend in ("auto", name)]
    # xgrammar parses nested repetitions in every possible way, and llguidance needs only one.
    repeats = any(
        p.kind == "ebnf" and sum(map(p.source.count, "*+")) > 1 and is_regular(p)
        for p in grammar.parts
    )
    refusals: dict[str, InvalidRequestError] = {}
    for name in reversed(names) if is_slow_at(grammar) or repeats else names:
        try:
            return name, able[name].compile(grammar)
        except InvalidRequestError as error:
            refusals[name] = error
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            refusals[name] = _refusal(grammar, f"is malformed: {first_line(error)}")
    raise refusals[names[-1]]


class GrammarCompiler:
    def __init__(
        self,
        able: dict[str, Backend],
        allowance: Allowance = _ALLOWANCE,
        cache_bytes: int = _CACHE_BYTES,
    ) -> None:
        """This forks, so it must come before any thread."""
        self._backends, self._allowance, self._room = able, allowance, cache_bytes
        self.sandbox = Sandbox(partial(compile_with_first_able, able), allowance)
        self._cache: OrderedDict[Grammar, Compiled] = OrderedDict()  # least recently used first
        self._pending: dict[Grammar, asyncio.Task[Compiled]] = {}
        self._waiters: Counter[Grammar] = Counter()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def get(self, grammar: Grammar) -> Compiled:
        if grammar in self._cache:
            self._cache.move_to_end(grammar)
            return self._cache[grammar]
        if grammar not in self._pending:
            self._pending[grammar] = asyncio.create_task(self._compile(grammar))
        task = self._pending[grammar]
        self._waiters[grammar] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiters -= Counter([grammar])
            if grammar not in self._waiters:
                self._pending.pop(grammar).cancel()  # If it is still at work, for nobody.

    async def _compile(self, grammar: Grammar) -> Compiled:
        try:
            async with self._turns:
                name, serialized = await self.sandbox.call(grammar)
        except ExceededError as error:
            seconds, size = self._allowance.cpu_seconds, self._allowance.memory_bytes >> 20
            reason = f"is too complex: it did not compile in {seconds} s and {size} MiB"
            raise _refusal(grammar, reason) from error
        compiled = await asyncio.to_thread(self._backends[name].load, serialized)
        self._cache[grammar] = compiled
        self._room -= _size(grammar, compiled)
        while self._room < 0:
            self._room += _size(*self._cache.popitem(last=False))
        return compiled


def _size(grammar: Grammar, compiled: Compiled) -> int:
    return compiled.size_bytes + len(grammar.rules) + sum(len(p.source) for p in grammar.parts)


def _refusal(grammar: Grammar, reason: str) -> InvalidRequestError:
    fields = [part.field for part in grammar.parts] or ["choices"]
    field = fields[0] if len(fields) == 1 else "tools"
    return InvalidRequestError(f"{field}: the grammar {reason}", field)
