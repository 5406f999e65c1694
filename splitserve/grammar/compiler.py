"""From a request's grammar to matchers: choosing a library, compiling safely, and caching."""

import asyncio
from collections import OrderedDict
from functools import partial

from splitserve.errors import InvalidRequestError, first_line
from splitserve.grammar.interface import Backend, Compiled
from splitserve.grammar.llguidance_backend import LLGuidance
from splitserve.grammar.sandbox import Allowance, ExceededError, Sandbox
from splitserve.grammar.xgrammar_backend import XGrammar
from splitserve.grammar.xgrammar_limits import is_slow_at
from splitserve.request import Grammar
from splitserve.tokenizer import Tokenizer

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
    refusals: dict[str, InvalidRequestError] = {}
    for name in reversed(names) if is_slow_at(grammar) else names:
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
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def get(self, grammar: Grammar) -> Compiled:
        if grammar in self._cache:
            self._cache.move_to_end(grammar)
            return self._cache[grammar]
        if grammar not in self._pending:
            await self._turns.acquire()  # Whoever leaves while waiting here costs nothing.
            if grammar in self._cache or grammar in self._pending:
                self._turns.release()
                return await self.get(grammar)
            self._pending[grammar] = asyncio.create_task(self._compile(grammar))
            self._pending[grammar].add_done_callback(partial(self._finish, grammar))
        return await asyncio.shield(self._pending[grammar])

    async def _compile(self, grammar: Grammar) -> Compiled:
        try:
            name, compiled = await self.sandbox.call(grammar)
        except ExceededError as error:
            seconds, size = self._allowance.cpu_seconds, self._allowance.memory_bytes >> 20
            reason = f"is too complex: it did not compile in {seconds} s and {size} MiB"
            raise _refusal(grammar, reason) from error
        return await asyncio.to_thread(self._backends[name].load, compiled)

    def _finish(self, grammar: Grammar, task: asyncio.Task[Compiled]) -> None:
        self._turns.release()
        del self._pending[grammar]
        if task.cancelled() or task.exception():
            return
        self._cache[grammar] = task.result()
        self._room -= _size(grammar, task.result())
        while self._room < 0:
            self._room += _size(*self._cache.popitem(last=False))


def _size(grammar: Grammar, compiled: Compiled) -> int:
    return compiled.size_bytes + len(grammar.rules) + sum(len(p.source) for p in grammar.parts)


def _refusal(grammar: Grammar, reason: str) -> InvalidRequestError:
    fields = [part.field for part in grammar.parts] or ["choices"]
    field = fields[0] if len(fields) == 1 else "tools"
    return InvalidRequestError(f"{field}: the grammar {reason}", field)
