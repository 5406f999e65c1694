"""Validates what a caller sends, and makes the error that names the field at fault."""

from typing import Annotated, Any, TypeAlias, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator

from splitserve.errors import InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.schema.json_values import JsonSize, load_json

MAX_DOCUMENT_BYTES = 256 << 10
MAX_NESTING = 64
MAX_TOKEN_IDS = 2_000_000
_MAX_FIELDS = 256
_MAX_FIELD_PATH_CHARACTERS = 200  # An error quotes the path, and the caller chose its keys.

ModelT = TypeVar("ModelT", bound=BaseModel)


class StrictModel(BaseModel):
    """The base of every request body.

    Null means absent, no value is coerced to another type, and an unknown field is refused.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    @classmethod
    def is_ignorable(cls, name: str, value: object) -> bool:
        """Return whether a field with this value can be dropped without changing the answer."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _drop_ignorable_fields(cls, fields: Any) -> Any:
        budget.checkpoint()
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return {
            name: _whole_float_as_int(value)
            for name, value in fields.items()
            if value is not None and not cls.is_ignorable(name, value)
        }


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
        if problem["type"] == "extra_forbidden":
            reason = "this field, or this value of it, is not supported"
        elif problem["type"] == "value_error":  # One of our own validators raised it.
            reason = str(problem["ctx"]["error"])
        else:
            reason = problem["msg"]
        raise invalid(".".join(map(str, problem["loc"])), reason) from error


def invalid(field: str, reason: str) -> InvalidRequestError:
    """Return the error for a field's value. An empty `field` stands for the whole request."""
    field = field[:_MAX_FIELD_PATH_CHARACTERS]
    return InvalidRequestError(f"{field or 'the request'}: {reason}", field or None)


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


# The type of a field that holds a free-form JSON object.
Document: TypeAlias = Annotated[
    dict[str, Any], PlainValidator(read_document, json_schema_input_type=dict[str, Any] | str)
]
