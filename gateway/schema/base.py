"""How everything that a caller sends is validated, and the error that names the field."""

from typing import Annotated, Any, TypeAlias, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator

from splitserve.errors import InvalidRequestError

MAX_DOCUMENT_BYTES = 256 << 10
MAX_NESTING = 64
MAX_TOKEN_IDS = 2_000_000
_MAX_FIELDS = 256

M = TypeVar("M", bound=BaseModel)


class StrictModel(BaseModel):
    """Null means absent, no value is coerced to another type, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        """Whether a field can be dropped without changing the answer."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _drop_inert_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return {
            name: int(value) if isinstance(value, float) and _is_whole(value) else value
            for name, value in fields.items()
            if value is not None and not cls.is_inert(name, value)
        }


def _is_whole(number: float) -> bool:
    """JSON has one kind of number, so 40.0 is an integer."""
    return number.is_integer() and abs(number) < 2**53


def parse(kind: type[M], fields: object) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            reason = "this field, or this value of it, is not supported"
        raise invalid(".".join(map(str, problem["loc"]))[:200], reason) from error


def invalid(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field or 'the request'}: {reason}", field or None)


def read_document(value: object) -> dict[str, Any]:
    """A JSON object of the caller's own shape, or its text, within the limits."""
    too_large = ValueError(f"is larger than {MAX_DOCUMENT_BYTES >> 10} KiB")
    too_deep = ValueError(f"is nested more than {MAX_NESTING} levels deep")
    try:
        document = orjson.loads(value) if isinstance(value, str) else value
        if len(orjson.dumps(document)) > MAX_DOCUMENT_BYTES:
            raise too_large
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from error
    except orjson.JSONEncodeError as error:
        raise too_deep from error
    if not isinstance(document, dict):
        raise ValueError("must be a JSON object")
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if isinstance(member, dict | list)]
    if level:
        raise too_deep
    return document


Document: TypeAlias = Annotated[
    dict[str, Any], PlainValidator(read_document, json_schema_input_type=dict[str, Any] | str)
]
