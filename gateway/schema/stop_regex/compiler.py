"""Checks stop regexes, and compiles each of them once for a whole request."""

import weakref
from typing import Any, NamedTuple

from splitserve.errors import SplitserveError, first_line
from splitserve.gateway import budget
from splitserve.gateway.schema.stop_regex import backtracking, syntax
from splitserve.gateway.schema.stop_regex.automaton import Searcher
from splitserve.gateway.schema.stop_regex.sandbox import Sandbox

_MAX_SIZE = 250_000  # That takes about 0.2 s to compile.
_BYTES_PER_NODE = 120


class StopRegex(NamedTuple):
    """A pattern that has been checked."""

    source: str
    size: int  # in nodes of the backtracking engine
    automaton: syntax.Automaton | None  # None if it needs that engine


class StopRegexCompiler:
    """One request's stop regexes, and its share of the sandbox."""

    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self._patterns: dict[str, StopRegex] = {}
        self._tests: dict[object, Any] = {}

    def compile(self, source: str) -> StopRegex:
        """Return a pattern. Raise ValueError if it is invalid, too costly or matches empty text."""
        if source not in self._patterns:
            budget.checkpoint()
            pattern = self._build(source)
            if self._matches_empty_text(pattern):
                raise ValueError("matches the empty text")
            self._patterns[source] = pattern
        return self._patterns[source]

    def _build(self, source: str) -> StopRegex:
        try:
            parsed = syntax.parse(source)
            automaton = syntax.build_automaton(parsed, self._tests)
            size = syntax.compiled_size(parsed)
        except SplitserveError:
            raise
        except Exception as error:  # The parser lets errors of many kinds through.
            raise ValueError(f"is not a usable regular expression: {first_line(error)}") from error
        if size > _MAX_SIZE:
            raise ValueError(f"has more than {_MAX_SIZE} parts once its repeats are written out")
        budget.charge(size * _BYTES_PER_NODE, "its stop regexes")
        return StopRegex(source=source, size=size, automaton=automaton)

    def _matches_empty_text(self, pattern: StopRegex) -> bool:
        if pattern.automaton:
            return not Searcher(pattern.automaton.initial_state).search("", 0).is_partial
        self.sandbox.count_token()
        return self.sandbox.run(backtracking.matches_empty_text, pattern.source, size=pattern.size)


_compilers = weakref.WeakKeyDictionary[budget.Account, StopRegexCompiler]()


def current_compiler() -> StopRegexCompiler:
    """Return the current request's compiler, or a new one outside a request."""
    try:
        account = budget.current_account()
    except LookupError:
        return StopRegexCompiler()
    return _compilers.setdefault(account, StopRegexCompiler())


def check_stop_regex(source: str) -> str:
    """Return the regex. Raise ValueError if it is invalid, too costly or matches empty text."""
    return current_compiler().compile(source).source
