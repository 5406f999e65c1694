"""What xgrammar can be trusted with.

It compiles much that it does not enforce, so this lists what it does, and all else is refused.
"""

import re
from collections.abc import Iterator
from typing import Any

from splitserve.grammar.schema import CONSTRAINTS, DEFINITIONS, Path, Schema, subschemas
from splitserve.request import Grammar

_KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "integer": {"minimum", "maximum"},
    "number": set(),
    "string": set(),  # A length limit lets raw control characters through.
    "boolean": set(),
    "null": set(),
}
_TYPE_OF = {str: "string", int: "integer", bool: "boolean", type(None): "null"}
_NEEDS_NO_ESCAPE = re.compile(r"[ !#-\[\]-~]*")
_ESCAPE = r"\\[nrt!-/:-@\[-\]_`{-~]"  # Not \^, which it reads as a negation.
# No anchor inside, and no dot or negated class: those let newlines or broken UTF-8 through.
_PLAIN_REGEX = re.compile(
    rf"""\^?(
        {_ESCAPE} | \\[dw] | \(\?: | \((?!\?) | [^\\.^$\[(]
        | \[(?!\^)({_ESCAPE}|\\[dw]|[^\\\[\]])+\]
    )*+\$?""",
    re.VERBOSE,
)
# With a repeated group or a count from 100, a mask can take xgrammar tens of milliseconds.
_SLOW_REGEX = re.compile(r"\)[*+{]|\d{3},?\d*\}")


def is_slow_at(grammar: Grammar) -> bool:
    """128 tools take it 10 s to compile, and llguidance 0.2 s."""
    parts = grammar.parts
    large = len(parts) > 8 or sum(len(part.source) for part in parts) > 12 << 10
    return large or any(p.kind == "regex" and _SLOW_REGEX.search(p.source) for p in parts)


def reads_regex(regex: str) -> bool:
    return regex.isascii() and bool(_PLAIN_REGEX.fullmatch(regex))


def unenforced(root: Schema) -> Iterator[Path]:
    for path, schema in subschemas(root):
        for keyword, value in schema.items():
            moves_the_base = path and keyword in ("$id", "id")
            if moves_the_base or (
                keyword in CONSTRAINTS and not _enforces(keyword, value, schema, root)
            ):
                yield *path, keyword


def _enforces(keyword: str, value: Any, schema: Schema, root: Schema) -> bool:
    beside = CONSTRAINTS.intersection(schema) - {keyword}
    declared = schema.get("type")
    kinds = [str(kind) for kind in (declared if isinstance(declared, list) else [declared])]
    match keyword:
        case "type":
            return bool(kinds) and set(kinds) <= _KEYWORDS_OF.keys()
        case "anyOf":
            return not beside and bool(value)
        case "$ref":
            return not beside and value in _references(root)
        case "enum" | "const":
            values = value if keyword == "enum" else [value]
            return (
                beside <= {"type"}
                and isinstance(values, list)
                and bool(values)
                and all(_is_plain(each) for each in values)
                and (not beside or all(_TYPE_OF[type(each)] in kinds for each in values))
            )
    if not any(keyword in _KEYWORDS_OF.get(kind, ()) for kind in kinds):
        return False
    properties = schema.get("properties", {})
    match keyword:
        case "properties":
            return isinstance(value, dict) and all(map(_is_plain, value))
        case "required":
            known = list(properties) if isinstance(properties, dict) else []
            return isinstance(value, list) and all(name in known for name in value)
        case "additionalProperties":
            return value is False or not properties  # Or a declared name could come as another.
        case "items":
            return isinstance(value, dict)
        case _:
            return _is_plain(value) and type(value) is int and "number" not in kinds


def _is_plain(value: object) -> bool:
    if isinstance(value, str):
        return bool(_NEEDS_NO_ESCAPE.fullmatch(value))
    return value is None or (isinstance(value, int) and abs(value) < 2**31)


def _references(root: Schema) -> list[str]:
    return ["#"] + [
        f"#/{folder}/{name}"
        for folder in DEFINITIONS
        if isinstance(root.get(folder), dict)
        for name in root[folder]
        if re.fullmatch(r"[\w.-]+", name)
    ]
