"""Grammars by xgrammar, whose masks are the fastest."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xgrammar
from numpy.typing import NDArray

from splitserve.errors import InvalidRequestError, SplitserveError, first_line
from splitserve.grammar import schema
from splitserve.grammar.interface import Compiled, mask_words, take_bit
from splitserve.grammar.xgrammar_limits import reads_regex, unenforced
from splitserve.request import Grammar, GrammarPart

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")
# JSON's syntax allows half of a surrogate pair, but strict parsers such as pydantic's do not.
_ANY_CODE = '"u" [A-Fa-f0-9] [A-Fa-f0-9] '
_NO_SURROGATE = '"u" ([A-CEFa-cef0-9] [A-Fa-f0-9] | [Dd] [0-7]) '
_MAX_FORCED_BYTES = 128


class _Vocabulary(NamedTuple):
    end: int
    textless: frozenset[int]
    alphabet: list[bytes]  # each byte that is a token
    places: NDArray[np.intp]  # where a mask has their bits
    bits: NDArray[np.uint8]


class XGrammar:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        end = len(token_bytes)
        self._tokens = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[end])
        lone = {data: token for token, data in enumerate(token_bytes) if len(data) == 1}
        places, shifts = np.divmod(np.fromiter(lone.values(), np.intp), 8)
        textless, bits = frozenset(self._tokens.special_token_ids), (1 << shifts).astype(np.uint8)
        self._vocabulary = _Vocabulary(end, textless, list(lone), places, bits)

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
        return Compiled(lambda: _Matcher(grammar, self._vocabulary), grammar.memory_size_bytes)


class _Matcher:
    def __init__(self, grammar: xgrammar.CompiledGrammar, vocabulary: _Vocabulary) -> None:
        self._matcher, self._vocabulary = xgrammar.GrammarMatcher(grammar), vocabulary

    def accept(self, token: int) -> None:
        # The library would print a warning for a token without text.
        if token in self._vocabulary.textless or not self._matcher.accept_token(token):
            raise SplitserveError(f"the grammar does not allow token {token}")

    def undo(self, tokens: int) -> None:
        self._matcher.rollback(tokens)

    def forced(self) -> bytes:
        """The library's own search has no bound, and some grammars force text for ever."""
        end, _, alphabet, places, bits = self._vocabulary
        words, text = np.empty(mask_words(end), np.int32), b""
        while len(text) < _MAX_FORCED_BYTES and not self.write_mask(words):
            (allowed,) = (words.view(np.uint8)[places] & bits).nonzero()
            if len(allowed) != 1 or not self._matcher.accept_string(alphabet[allowed[0]]):
                break
            text += alphabet[allowed[0]]
        self.undo(len(text))
        return text

    def write_mask(self, words: NDArray[np.int32]) -> bool:
        self._matcher.fill_next_token_bitmask(words)
        return take_bit(words, self._vocabulary.end)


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
