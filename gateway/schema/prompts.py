"""A field that holds one prompt or a list of prompts, each as text or as token ids."""

from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator

from splitserve.request import MAX_CHOICES

_Prompts: TypeAlias = str | list[int] | list[str] | list[list[int]]


def is_batch(prompts: object) -> bool:
    """Return whether a valid field is a list of prompts, and not a single prompt."""
    return isinstance(prompts, list) and not _is_token_ids(prompts[:1])


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or _is_token_ids(value)


def _check_prompts(value: Any) -> Any:
    if _is_prompt(value):
        return value
    if isinstance(value, list):
        if len(value) > MAX_CHOICES:
            raise ValueError(f"must be token ids, or at most {MAX_CHOICES} prompts")
        if all(map(_is_prompt, value)):
            return value
    raise ValueError("must be a string or a list of token ids, or a list of either")


Prompts: TypeAlias = Annotated[
    _Prompts, PlainValidator(_check_prompts, json_schema_input_type=_Prompts)
]
