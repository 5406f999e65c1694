"""Parses a pattern, counts its size, and builds its automaton.

Only this file uses the `regex` module's internals. The module's own parser reads the pattern, and
its own engine tests single characters, so both engines agree on flags and on Unicode.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import regex

from splitserve.gateway import budget
from splitserve.gateway.schema.stop_regex.automaton import State

_core: Any = importlib.import_module("regex._regex_core")

_MAX_STATES = 300  # Each may cost a microsecond for each character.
_BYTES_PER_STATE = 200
_BYTES_PER_TEST = 1500
_BYTES_PER_CODE_WORD = 100
# With these flags, matches are chosen differently, or depend on more than one character.
_BACKTRACKING_FLAGS = (
    regex.BESTMATCH | regex.ENHANCEMATCH | regex.LOCALE | regex.POSIX | regex.REVERSE | regex.WORD
)
_CHARACTERS = _core.Any, _core.Character, _core.Property, _core.Range, _core.SetBase
_END_ASSERTIONS = _core.EndOfLine, _core.EndOfString, _core.EndOfStringLine
_OTHER_ASSERTIONS = _core.Boundary, _core.StartOfLine, _core.StartOfString
_ASSERTIONS = _END_ASSERTIONS + _OTHER_ASSERTIONS


class Parsed(NamedTuple):
    """A pattern's syntax tree, and what the parser has noted about it."""

    root: Any
    info: Any


def parse(source: str) -> Parsed:
    """Parse a pattern as `regex.compile` does, and raise what it would for bad syntax."""
    flags = 0
    while True:
        reader = _core.Source(source)
        info = _core.Info(flags, reader.char_type, {})
        info.guess_encoding = regex.UNICODE
        reader.ignore_space = bool(info.flags & regex.VERBOSE)
        reader.use_unicode_space(bool(info.flags & regex.VERSION1))
        try:
            root = _core._parse_pattern(reader, info)
            break
        except _core._UnscopedFlagSet:  # A flag applies to the whole pattern, so start again.
            flags = info.global_flags
    if not reader.at_end():
        raise regex.error("unbalanced parenthesis", source, reader.pos)
    encodings = info.flags & (regex.ASCII | regex.LOCALE | regex.UNICODE)
    if encodings.bit_count() > 1:
        raise ValueError("only one of the flags a, L and u may be set")
    if not encodings:
        info.flags |= regex.UNICODE
    root.fix_groups(source, bool(info.flags & regex.REVERSE), False)
    return Parsed(root=root, info=info)


def compiled_size(parsed: Parsed) -> int:
    """Count the nodes that the module would build for a pattern. This changes the tree."""
    root, info = parsed
    return _count_nodes(root.optimise(info, bool(info.flags & regex.REVERSE)).pack_characters(info))


def _count_nodes(node: Any) -> int:
    children = [*getattr(node, "items", ()), *getattr(node, "branches", ())]
    children += [value for value in vars(node).values() if isinstance(value, _core.RegexBase)]
    # A repeat is unrolled: a copy for each time that it must match, and one more for the rest.
    num_copies = getattr(node, "min_count", 0) + 1
    return 1 + num_copies * sum(map(_count_nodes, children))


class _NeedsBacktrackingError(Exception):
    """A pattern has no automaton, or none that is small enough."""


class Automaton(NamedTuple):
    """A pattern as a nondeterministic finite automaton."""

    initial_state: State
    num_states: int


def build_automaton(parsed: Parsed, tests: dict[object, Any]) -> Automaton | None:
    """Return a pattern's automaton if it has one. `tests` is a cache that automata may share."""
    if parsed.info.flags & _BACKTRACKING_FLAGS:
        return None
    builder = _Builder(parsed.info, tests)
    try:
        initial_state = builder.build(parsed.root, State())
    except _NeedsBacktrackingError:
        return None
    budget.charge(builder.num_states * _BYTES_PER_STATE, "its stop regexes")
    return Automaton(initial_state=initial_state, num_states=builder.num_states)


class _Builder:
    """Turns a syntax tree into states, from the end of the pattern to its start."""

    def __init__(self, info: Any, tests: dict[object, Any]) -> None:
        self.num_states = 0
        self._info = info
        self._tests = tests
        # The states that lead, without reading, to an assertion that may fail at the text's end.
        self._may_fail_at_end: set[State] = set()

    def build(self, node: Any, successor: State) -> State:
        """Return the state that matches a node, and then goes on to `successor`."""
        kind = type(node)
        if kind is _core.Group:
            return self.build(node.subpattern, successor)
        if kind is _core.Sequence:
            for item in reversed(node.items):
                successor = self.build(item, successor)
            return successor
        if kind is _core.Branch:
            return self._state([self.build(branch, successor) for branch in node.branches])
        # The module has rules of its own for a repeat that makes no progress, and for the partial
        # matches of a lazy one.
        if kind is _core.GreedyRepeat and not _may_be_empty(node.subpattern):
            return self._build_repeat(node, successor)
        if kind in _ASSERTIONS or isinstance(node, _CHARACTERS):
            state = self._state([successor], reads_character=kind not in _ASSERTIONS)
            state.test = self._compile_test(node)
            if kind in _OTHER_ASSERTIONS:
                self._may_fail_at_end.add(state)
            return state
        raise _NeedsBacktrackingError

    def _build_repeat(self, node: Any, successor: State) -> State:
        # At the text's end the module never repeats a group again, and so would hold back less.
        if successor in self._may_fail_at_end and not isinstance(node.subpattern, _CHARACTERS):
            raise _NeedsBacktrackingError
        if node.max_count is None:
            state = self._state([successor])
            state.successors.insert(0, self.build(node.subpattern, state))
        else:
            state = successor
            for _ in range(node.max_count - node.min_count):
                state = self._state([self.build(node.subpattern, state), successor])
        for _ in range(node.min_count):
            state = self.build(node.subpattern, state)
        return state

    def _state(self, successors: list[State], *, reads_character: bool = False) -> State:
        self.num_states += 1
        if self.num_states > _MAX_STATES:
            raise _NeedsBacktrackingError
        state = State(successors=successors, reads_character=reads_character)
        if not reads_character and self._may_fail_at_end.intersection(successors):
            self._may_fail_at_end.add(state)
        return state

    def _compile_test(self, node: Any) -> Callable[[str, int], object]:
        """Compile a single character, class or assertion with the module's engine."""
        if not _can_be_tested_alone(node, self._info.flags):
            raise _NeedsBacktrackingError
        flags = self._info.flags
        instructions = node.optimise(self._info, False).compile()
        code = _core._flatten_code([*instructions, [_core.OP.SUCCESS]])
        key = flags, *code
        if key not in self._tests:
            budget.charge(_BYTES_PER_TEST + _BYTES_PER_CODE_WORD * len(code), "its stop regexes")
            # It has no groups, no named lists, no required string and no timeout.
            test = _core._regex.compile("", flags, code, {}, {}, {}, [], 0, (), 0, 0, None)
            self._tests[key] = partial(test.match, concurrent=False)  # This keeps the GIL.
        test_function: Callable[[str, int], object] = self._tests[key]
        return test_function


def _can_be_tested_alone(node: Any, pattern_flags: int) -> bool:
    """Return whether a node matches the same alone as within its pattern.

    With full case folding, "ß" matches "ss". And the module's optimizer has rules of its own where
    a flag holds in only part of a pattern, or case is ignored in ASCII alone.
    """
    is_ascii = pattern_flags & regex.ASCII
    encoding = _core.ASCII_ENCODING if is_ascii else _core.UNICODE_ENCODING
    if getattr(node, "encoding", 0) not in (0, encoding):
        return False
    if isinstance(node, (_core.Any, *_ASSERTIONS)) or node in _core.CHARSET_ESCAPES.values():
        return True  # These have no case. The escapes are \d, \s, \w and their opposites.
    if pattern_flags & regex.IGNORECASE:
        return node.case_flags == regex.IGNORECASE and not is_ascii
    return not node.case_flags


def _may_be_empty(node: Any) -> bool:
    """Return whether a node may match without reading a character, or might for all we know."""
    if isinstance(node, _core.Sequence):
        return all(map(_may_be_empty, node.items))
    if isinstance(node, _core.Branch):
        return any(map(_may_be_empty, node.branches))
    if isinstance(node, _core.Group | _core.GreedyRepeat):
        return getattr(node, "min_count", 1) == 0 or _may_be_empty(node.subpattern)
    return not isinstance(node, _CHARACTERS)
