"""Grammars by llguidance, which refuses whatever it cannot enforce."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray

from splitserve.errors import InvalidRequestError, SplitserveError, first_line
from splitserve.grammar import schema
from splitserve.grammar.interface import Compiled, take_bit
from splitserve.request import Grammar, GrammarPart

_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'nrbtf\\"',  # With \u, a declared key could come again in disguise.
}
_LIMITS = llguidance.LLParserLimits(max_items_in_row=50_000, step_max_items=500_000)
_EXACT = 2**53 - 1  # The library reads numbers as floats.
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_MATCHER_BYTES = 1 << 20  # The library does not say.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = (
    "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)-"
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29"
)
# The library's formats allow the year 0, February 29th in any year, and a 60th second.
_STRICTER_FORMATS = {
    "date": f"^({_REAL_DAY})$",
    "date-time": f"^({_REAL_DAY})T..:..:[0-5]",
    "time": "^..:..:[0-5]",
}


@dataclass(frozen=True)
class _Tokens:
    """A tokenizer as `llguidance.TokenizerWrapper` reads it."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class LLGuidance:
    def __init__(self, token_bytes: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self._end = len(token_bytes)
        # No UTF-8 text has the byte FF, so that is how the library marks a token without text.
        tokens = [data or b"\xff<%d>" % token for token, data in enumerate([*token_bytes, b""])]
        wrapper = llguidance.TokenizerWrapper(_Tokens(tokens, self._end, encode))
        self._tokens = llguidance.LLTokenizer(wrapper)

    def compile(self, grammar: Grammar) -> str:
        parts = [{"name": f"g{i}", **self._convert(part)} for i, part in enumerate(grammar.parts)]
        whole = {"lark_grammar": grammar.rules}, *parts
        if problem := self._problem(*whole):
            raise InvalidRequestError(f"the grammar cannot be enforced: {problem}")
        return json.dumps({"grammars": whole})

    def load(self, compiled: str) -> Compiled:
        start = llguidance.LLMatcher(self._tokens, compiled, log_level=0, limits=_LIMITS)
        size = _MATCHER_BYTES + 16 * len(compiled)
        return Compiled(lambda: _Matcher(start, self._end), size)

    def _convert(self, part: GrammarPart) -> dict[str, Any]:
        if part.kind == "json_schema":
            root = schema.load(part)
            for path, reason in _unenforced(root):
                raise schema.refusal(part, path, f"cannot be enforced: {reason}")
            converted = _as_grammar(root)
            if self._problem(converted):
                raise self._blame_keyword(part)
            return converted
        try:
            converted = {"lark_grammar": _as_lark(part)}
        except Exception as error:  # Its GBNF reader raises errors of several kinds.
            raise schema.refusal(part, (), first_line(error)) from error
        if problem := self._problem(converted):
            raise schema.refusal(part, (), problem)
        return converted

    def _problem(self, *grammars: dict[str, Any]) -> str:
        source = json.dumps({"grammars": grammars})
        matcher = llguidance.LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        return _reason(matcher)

    def _blame_keyword(self, part: GrammarPart) -> InvalidRequestError:
        """Its errors do not say where. Find the keyword from which on the schema fails."""

        def problem_with_first(count: int) -> str:
            root = schema.load(part)
            for _, owner, keyword in _keywords(root)[count:]:
                del owner[keyword]
            return self._problem(_as_grammar(root))

        keywords = _keywords(schema.load(part))
        count = bisect_left(range(len(keywords)), True, key=lambda n: bool(problem_with_first(n)))
        path = (*keywords[count - 1][0], keywords[count - 1][2]) if count else ()
        return schema.refusal(part, path, f"cannot be enforced: {problem_with_first(count)}")


class _Matcher:
    """The library's errors are final, but one that a draft meets must not be."""

    def __init__(self, start: llguidance.LLMatcher, end: int) -> None:
        self._start, self._matcher, self._end = start, start.deep_copy(), end
        self._accepted: list[int] = []

    def accept(self, token: int) -> None:
        allowed = self._matcher.try_consume_tokens([token])
        self._check()
        if not allowed:
            raise SplitserveError(f"the grammar does not allow token {token}")
        self._accepted.append(token)

    def undo(self, tokens: int) -> None:
        del self._accepted[-tokens:]
        if not self._matcher.rollback(tokens):
            self._replay()

    def forced(self) -> bytes:
        data = self._matcher.compute_ff_bytes()
        self._check()
        return data

    def write_mask(self, words: NDArray[np.int32]) -> bool:
        self._matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)
        self._check()
        return take_bit(words, self._end)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _reason(self._matcher)
            self._replay()
            raise InvalidRequestError(f"the grammar cannot go on: {reason}")

    def _replay(self) -> None:
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._accepted)


def _reason(matcher: llguidance.LLMatcher) -> str:
    """Later lines of an error dump the parser's state and the grammar."""
    lines = matcher.get_error().split("<state>")[0].splitlines()
    return " ".join(" ".join(lines[:4]).split())[:300]


def _as_lark(part: GrammarPart) -> str:
    if part.kind == "regex":
        return f"start: /{llguidance.regex_to_lark(part.source, 'dw')}/"
    lark = str(gbnf_to_lark(part.source))
    # As one terminal it is matched exactly, where a lexer would take each of several greedily.
    return lark.replace("start:", "start: WHOLE_TEXT\nWHOLE_TEXT:", 1) if is_regular(part) else lark


def is_regular(part: GrammarPart) -> bool:
    """Whether an EBNF grammar has no recursion. Only then are all its other rules terminals."""
    try:
        lark = gbnf_to_lark(part.source)
    except Exception:
        return False
    return (
        re.findall(r"^[a-z]\w*(?=:)", lark, re.MULTILINE) == ["start"] and lark.count("start") == 1
    )


def _unenforced(root: schema.Schema) -> Iterator[tuple[schema.Path, str]]:
    """What the library takes without a word, and gets wrong."""
    for path, each in schema.subschemas(root):
        for keyword in ("const", "enum"):
            digits = re.findall(
                r'"(?:[^"\\]|\\.)*"|(?<![.\d])(\d{16,})', json.dumps(each.get(keyword))
            )
            if any(number and int(number) > _EXACT for number in digits):
                yield (*path, keyword), f"a number is beyond {_EXACT}"
        for keyword, sign in _BOUNDS.items():
            if isinstance(bound := each.get(keyword), int | float) and sign * bound > _EXACT:
                yield (*path, keyword), f"it is beyond {_EXACT}"
        least = each.get("minProperties")
        if isinstance(least, int) and least > len(each.get("required", ())) + 1:
            yield (*path, "minProperties"), "a key could be repeated"


def _as_grammar(root: schema.Schema) -> dict[str, Any]:
    for _, each in schema.subschemas(root):
        if pattern := _STRICTER_FORMATS.get(each.get("format", "")):
            each["allOf"] = [*each.get("allOf", []), {"pattern": pattern}]
        for keyword, sign in _BOUNDS.items():
            if isinstance(bound := each.get(keyword), int | float) and sign * bound < -_EXACT:
                each[keyword] = -sign * _EXACT
        if schema.may_be(each, "number"):
            _step_inside(each, "exclusiveMinimum", "minimum", 1)
            _step_inside(each, "exclusiveMaximum", "maximum", -1)
    return {"json_schema": {**root, "x-guidance": _LAYOUT}}


def _step_inside(number: schema.Schema, exclusive: str, inclusive: str, sign: int) -> None:
    """The library lets some exclusive bounds through, and 0.999... is read as 1 anyway."""
    bound = number.get(inclusive) if number.get(exclusive) is True else number.get(exclusive)
    if isinstance(bound, int | float) and bound is not False and abs(bound) < 1e6:
        inside = round(bound + sign * 1e-9, 9)
        number[inclusive] = sign * max(sign * inside, sign * number.get(inclusive, inside))
        del number[exclusive]


def _keywords(root: schema.Schema) -> list[tuple[schema.Path, schema.Schema, str]]:
    """Outermost first, as they hold the others. A oneOf is to blame only if nothing else is."""
    found = [
        (path, owner, keyword)
        for path, owner in reversed(schema.subschemas(root))
        for keyword in owner
        if keyword in schema.CONSTRAINTS
    ]
    return sorted(found, key=lambda each: each[2] == "oneOf")
