"""Validates what a caller sends, and makes the error that names the field at fault."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import orjson
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from splitserve.errors import InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.schema.generation_fields import Unsupported
from splitserve.gateway.schema.json_values import JsonSize, load_json

MAX_DOCUMENT_BYTES = 256 << 10
MAX_NESTING = 64
MAX_TOKEN_IDS = 2_000_000
_MAX_FIELDS = 256
_MAX_FIELD_PATH_CHARACTERS = 200  # An error quotes the path, and the caller chose its keys.
_MAX_LOGGED_NAMES = 1000
_CODES_BY_PROBLEM = {"missing": "missing_required_parameter"}

logger = logging.getLogger(__name__)
_logged_names: set[tuple[str, str]] = set()
ModelT = TypeVar("ModelT", bound=BaseModel)


class StrictModel(BaseModel):
    """The base of every request body.

    Null means absent, no value is coerced to another type, and an unknown field is left out.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")
    # Fields that would change the answer. Any that the class does not declare is refused.
    unsupported_fields: ClassVar[Mapping[str, Unsupported]] = {}

    @classmethod
    def is_ignorable(cls, name: str, value: object) -> bool:
        """Return whether a field with this value is dropped without a word."""
        return False

    @classmethod
    def restate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields with any that other APIs nest or shape differently as our own."""
        return fields

    @classmethod
    def check_unknown(cls, name: str, value: object) -> None:
        """Refuse a field that the class does not declare, if it is meant to change the answer."""
        unsupported = cls.unsupported_fields.get(name)
        if not unsupported:
            note_ignored("field", name)
        elif unsupported.has_effect(value):
            advice = f": {unsupported.advice}" if unsupported.advice else " here"
            raise FieldError(name, f"this field is not supported{advice}", "unsupported_parameter")

    @model_validator(mode="before")
    @classmethod
    def _keep_declared_fields(cls, fields: Any) -> Any:
        budget.checkpoint()
        if not isinstance(fields, dict):
            return fields
        fields = cls.restate(fields)
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        declared = _declared_names(cls)
        kept = {}
        for name, value in fields.items():
            if value is None or cls.is_ignorable(name, value):
                continue
            if name in declared:
                kept[name] = _whole_float_as_int(value)
            else:
                budget.checkpoint()
                cls.check_unknown(name, value)
        return kept


class FieldError(ValueError):
    """A validator's complaint about one field of its object. `parse` adds the object's path."""

    def __init__(self, name: str, reason: str, code: str) -> None:
        super().__init__(reason)
        self.name = name
        self.code = code


def note_ignored(kind: str, name: str) -> None:
    """Log that something a caller sent is ignored, the first time that its name is seen."""
    key = kind, name[:_MAX_FIELD_PATH_CHARACTERS]
    if key not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(key)
        logger.info("the %s %r is ignored", *key)


@cache
def _declared_names(model_class: type[BaseModel]) -> set[object]:
    names: set[object] = set()
    for name, field in model_class.model_fields.items():
        alias = field.validation_alias
        names.update(alias.choices if isinstance(alias, AliasChoices) else [alias or name])
    return names


def _whole_float_as_int(value: object) -> object:
    """Turn a float such as 40.0 into an integer, since JSON has only one kind of number."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def parse(model_class: type[ModelT], fields: object) -> ModelT:
    """Validate decoded JSON with a pydantic class, and return the instance.

    Raise `InvalidRequestError` for the first problem that is found.
    """
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        path = list(map(str, problem["loc"]))
        reason = problem["msg"]
        is_wrong_type = problem["type"].endswith("_type")
        code = "invalid_type" if is_wrong_type else _CODES_BY_PROBLEM.get(problem["type"])
        if problem["type"] == "value_error":  # One of our own validators raised it.
            cause = problem["ctx"]["error"]
            reason = str(cause)
            if isinstance(cause, FieldError):
                path.append(cause.name)
                code = cause.code
        raise invalid(".".join(path), reason, code) from error


def invalid(field: str, reason: str, code: str | None = None) -> InvalidRequestError:
    """Return the error for a field's value. An empty `field` stands for the whole request."""
    field = field[:_MAX_FIELD_PATH_CHARACTERS]
    return InvalidRequestError(f"{field or 'the request'}: {reason}", field or None, code=code)


def read_document(value: object) -> dict[str, Any]:
    """Return a free-form JSON object, such as a schema, from the object itself or from its text.

    Raise ValueError if it is not an object, or is too large or too deeply nested.
    """
    too_deep = ValueError(f"is nested more than {MAX_NESTING} levels deep")
    too_large = ValueError(f"is larger than {MAX_DOCUMENT_BYTES >> 10} KiB")
    document = value
    try:
        if isinstance(value, str):
            text = value.encode()
            size = JsonSize.of(text)
            if size.num_commas + size.num_brackets > MAX_DOCUMENT_BYTES:
                raise too_large
            document = load_json(text, size)
        num_bytes = len(orjson.dumps(document))
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from error
    except orjson.JSONEncodeError as error:  # orjson has a nesting limit of its own.
        raise too_deep from error
    if num_bytes > MAX_DOCUMENT_BYTES:
        raise too_large
    if not isinstance(document, dict):
        raise ValueError("must be a JSON object")
    containers: list[Any] = [document]
    for _ in range(MAX_NESTING):
        containers = _nested_containers(containers)
        if not containers:
            return document
    raise too_deep


def _nested_containers(containers: list[Any]) -> list[Any]:
    """Return the objects and arrays that lie one level below these."""
    nested = []
    for container in containers:
        members = container.values() if isinstance(container, dict) else container
        nested += [member for member in members if isinstance(member, dict | list)]
    return nested


Priority: TypeAlias = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# The type of a field that holds a free-form JSON object.
Document: TypeAlias = Annotated[
    dict[str, Any], PlainValidator(read_document, json_schema_input_type=dict[str, Any] | str)
]
