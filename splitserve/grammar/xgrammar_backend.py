"""Grammars by xgrammar, whose masks are the fastest."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgrammar
from numpy.typing import NDArray

from splitserve.errors import InvalidRequestError, SplitserveError, first_line
from splitserve.grammar import schema
from splitserve.grammar.interface import Compiled, take_bit
from splitserve.grammar.xgrammar_limits import reads_regex, unenforced
from splitserve.request import Grammar, GrammarPart

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")
# JSON's syntax allows half of a surrogate pair, but strict parsers such as pydantic's do not.
_ANY_CODE = '"u" [A-Fa-f0-9] [A-Fa-f0-9] '
_NO_SURROGATE = '"u" ([A-CEFa-cef0-9] [A-Fa-f0-9] | [Dd] [0-7]) '


class XGrammar:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._end = len(token_bytes)
        self._tokens = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[self._end])

    def compile(self, grammar: Grammar) -> str:
        parts: dict[str, Any] = {
            f"g{index}": _convert(part) for index, part in enumerate(grammar.parts)
        }
        compiler = xgrammar.GrammarCompiler(self._tokens, max_threads=1, cache_enabled=False)
        try:
            whole = xgrammar.Grammar.from_lark(grammar.rules, named_grammars=parts)
            return str(compiler.compile_grammar(whole).serialize_json())
        except RuntimeError as error:
            raise InvalidRequestError(_reason(error)) from error

    def load(self, compiled: str) -> Compiled:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, self._tokens)
        return Compiled(lambda: _Matcher(grammar, self._end), grammar.memory_size_bytes)


class _Matcher:
    def __init__(self, grammar: xgrammar.CompiledGrammar, end: int) -> None:
        self._matcher, self._end = xgrammar.GrammarMatcher(grammar), end

    def accept(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise SplitserveError(f"the grammar does not allow token {token}")

    def undo(self, tokens: int) -> None:
        self._matcher.rollback(tokens)

    def forced(self) -> bytes:
        try:
            return str(self._matcher.find_jump_forward_string()).encode()
        except (UnicodeError, RuntimeError):  # It begins or ends inside a character.
            return b""

    def write_mask(self, words: NDArray[np.int32]) -> bool:
        self._matcher.fill_next_token_bitmask(words)
        return take_bit(words, self._end)


def _convert(part: GrammarPart) -> xgrammar.Grammar:
    try:
        if part.kind == "ebnf":
            return xgrammar.Grammar.from_ebnf(part.source)
        if part.kind == "regex":
            if not reads_regex(part.source):
                raise schema.refusal(part, (), "xgrammar would misread this regex")
            return xgrammar.Grammar.from_regex(part.source)
        root = schema.load(part)
        if path := next(unenforced(root), None):
            raise schema.refusal(part, path, "xgrammar does not enforce this keyword here")
        rules = str(xgrammar.Grammar.from_json_schema(json.dumps(root), any_whitespace=False))
        return xgrammar.Grammar.from_ebnf(rules.replace(_ANY_CODE, _NO_SURROGATE))
    except RuntimeError as error:
        raise schema.refusal(part, (), _reason(error)) from error


def _reason(error: Exception) -> str:
    return _LOG_PREFIX.sub("", first_line(error))
