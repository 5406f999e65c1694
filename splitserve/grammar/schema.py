"""Walking a JSON schema, and tidying it before a grammar library sees it."""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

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


def subschemas(schema: object, path: Path = ()) -> Iterator[tuple[Path, Schema]]:
    """Innermost first."""
    if not isinstance(schema, dict):
        return
    for keyword, value in list(schema.items()):
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, child in value.items():
                yield from subschemas(child, (*path, keyword, name))
        elif keyword in _NESTED and isinstance(value, list):
            for index, child in enumerate(value):
                yield from subschemas(child, (*path, keyword, index))
        elif keyword in _NESTED:
            yield from subschemas(value, (*path, keyword))
    yield path, schema


def may_be(schema: Schema, kind: str) -> bool:
    declared = schema.get("type", kind)
    return kind in declared if isinstance(declared, list) else bool(declared == kind)


def refusal(part: GrammarPart, path: Path, reason: str) -> InvalidRequestError:
    field = ".".join(map(str, (part.field, *path)))
    return InvalidRequestError(f"{field}: {reason}", field)
