"""What a caller may ask for, through any front door."""

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from splitserve.gateway.schema import stop_regex as stop_patterns
from splitserve.gateway.schema.base import MAX_DOCUMENT_BYTES, Document, StrictModel, invalid
from splitserve.request import MAX_TOP_LOGPROBS, GrammarPart

MAX_N = 128

_Source = Annotated[str, Field(min_length=1, max_length=MAX_DOCUMENT_BYTES)]
_Stops = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
_Pattern = Annotated[str, Field(max_length=256), AfterValidator(stop_patterns.check)]
_Patterns = Annotated[list[_Pattern], Field(max_length=8, fail_fast=True)]
_Bias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_integer_keys(bias: Any) -> object:
    if not isinstance(bias, dict):
        return bias
    if len(bias) > 4096:
        raise ValueError("has more than 4096 entries")
    try:
        return {int(token): value for token, value in bias.items()}
    except ValueError as error:
        raise ValueError("its keys must be token ids") from error


class JsonSchemaFormat(StrictModel):
    document: Document = Field({"type": "object"}, alias="schema")

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name in ("name", "description", "strict")  # Every schema is enforced.


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self


class Options(StrictModel):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[_Bias, BeforeValidator(_with_integer_keys)] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[_Stops, BeforeValidator(_as_list, json_schema_input_type=str | _Stops)] = []
    stop_regex: Annotated[
        _Patterns, BeforeValidator(_as_list, json_schema_input_type=str | _Patterns)
    ] = []
    stop_token_ids: list[int] = Field([], max_length=256)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: Document | None = None
    regex: _Source | None = None
    ebnf: _Source | None = None
    choices: list[str] | None = Field(None, min_length=1, max_length=4096)

    @property
    def scores_prompt(self) -> bool:
        return self.echo

    @property
    def constraints(self) -> list[str]:
        """The fields that say what the text must match."""
        fields = ("json_schema", "regex", "ebnf", "choices")
        given = [name for name in fields if getattr(self, name) is not None]
        return given + ["response_format"] * (self.response_format.type != "text")

    def grammar_part(self) -> GrammarPart | None:
        if self.regex:
            return GrammarPart("regex", self.regex, "regex")
        if self.ebnf:
            return GrammarPart("ebnf", self.ebnf, "ebnf")
        if self.json_schema is not None:
            return schema_part(self.json_schema, "json_schema")
        if given := self.response_format.json_schema:
            return schema_part(given.document, "response_format.json_schema.schema")
        if self.response_format.type == "json_object":
            return schema_part({"type": "object"}, "response_format")
        return None

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        if len(given := self.constraints) > 1:
            raise invalid(given[0], f"cannot be combined with {given[1]}")
        if sum(map(len, self.choices or ())) > MAX_DOCUMENT_BYTES:
            raise invalid("choices", f"has more than {MAX_DOCUMENT_BYTES} characters")
        return self


def schema_part(schema: dict[str, Any], field: str) -> GrammarPart:
    return GrammarPart("json_schema", orjson.dumps(schema).decode(), field)
