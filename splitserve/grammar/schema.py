"""Walking a JSON schema, and tidying it before a grammar library sees it."""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from splitserve.errors import InvalidRequestError
from splitserve.request import GrammarPart

Path: TypeAlias = tuple[str | int, ...]
Schema: TypeAlias = dict[str, Any]

DEFINITIONS = "$defs", "definitions"
_BY_NAME = {*DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies"}
_NESTED = {
    "additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items",
    "not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems",
    "unevaluatedProperties",
}  # fmt: skip
# The keywords that can make an instance invalid, in any draft. Every other is an annotation.
CONSTRAINTS = {
    *_BY_NAME.difference(DEFINITIONS), *_NESTED, "$dynamicRef", "$recursiveRef", "$ref", "const",
    "dependentRequired", "disallow", "divisibleBy", "enum", "exclusiveMaximum", "exclusiveMinimum",
    "extends", "format", "maxContains", "maximum", "maxItems", "maxLength", "maxProperties",
    "minContains", "minimum", "minItems", "minLength", "minProperties", "multipleOf", "pattern",
    "required", "type", "uniqueItems",
}  # fmt: skip
_STANDARD_FORMATS = {
    "date", "date-time", "duration", "email", "hostname", "idn-email", "idn-hostname", "ipv4",
    "ipv6", "iri", "iri-reference", "json-pointer", "regex", "relative-json-pointer", "time", "uri",
    "uri-reference", "uri-template", "uuid",
}  # fmt: skip


def load(part: GrammarPart) -> Schema:
    """Without the keywords that constrain nothing, which a library might refuse."""
    root: Schema = json.loads(part.source)
    for _, schema in subschemas(root):
        if str(schema.get("format")) not in _STANDARD_FORMATS:
            schema.pop("format", None)  # such as OpenAPI's int32
        if schema.get("uniqueItems") is False or not may_be(schema, "array"):
            schema.pop("uniqueItems", None)
    return root


def subschemas(root: Schema) -> list[tuple[Path, Schema]]:
    """Innermost first, with whatever a `$ref` points to outside the usual places."""
    found = list(_within(root, ()))
    known = {id(schema) for _, schema in found}
    for _, schema in found:  # It grows.
        path, target = _resolve(root, schema.get("$ref"))
        new = (
            [each for each in _within(target, path) if id(each[1]) not in known]
            if id(target) not in known
            else []
        )
        known.update(id(own) for _, own in new)
        found += new
    return found


def _resolve(root: Schema, reference: object) -> tuple[Path, object]:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return (), None
    path = tuple(
        unquote(part).replace("~1", "/").replace("~0", "~") for part in reference[2:].split("/")
    )
    target: Any = root
    try:
        for part in path:
            target = target[int(part) if isinstance(target, list) else part]
    except (LookupError, TypeError, ValueError):
        return (), None
    return path, target


def _within(schema: object, path: Path) -> Iterator[tuple[Path, Schema]]:
    if not isinstance(schema, dict):
        return
    for keyword, value in list(schema.items()):
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, child in value.items():
                yield from _within(child, (*path, keyword, name))
        elif keyword in _NESTED and isinstance(value, list):
            for index, child in enumerate(value):
                yield from _within(child, (*path, keyword, index))
        elif keyword in _NESTED:
            yield from _within(value, (*path, keyword))
    yield path, schema


def may_be(schema: Schema, kind: str) -> bool:
    declared = schema.get("type", kind)
    return kind in declared if isinstance(declared, list) else bool(declared == kind)


def refusal(part: GrammarPart, path: Path, reason: str) -> InvalidRequestError:
    field = ".".join(map(str, (part.field, *path)))
    return InvalidRequestError(f"{field}: {reason}", field)
