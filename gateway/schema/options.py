"""The generation options that a caller may set, through any API."""

from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from splitserve.gateway.schema import synonyms
from splitserve.gateway.schema.base import (
    MAX_DOCUMENT_BYTES,
    MAX_TOKEN_IDS,
    Document,
    FieldError,
    Priority,
    StrictModel,
    invalid,
)
from splitserve.gateway.schema.generation_fields import GENERATION_FIELDS, Unsupported, likely_meant
from splitserve.gateway.schema.stop_regex.compiler import check_stop_regex
from splitserve.request import MAX_TOP_LOGPROBS, GrammarPart

MAX_N = 128
_MAX_LOGIT_BIASES = 4096
_MAX_BAD_WORDS = 1024
_MAX_ALLOWED_TOKENS = 1 << 18
_MAX_TOKEN_ID_CHARACTERS = 18  # Longer numbers are slow to read, and can be made to hash alike.

_GrammarSource = Annotated[str, Field(min_length=1, max_length=MAX_DOCUMENT_BYTES)]
_StopString = Annotated[str, Field(max_length=1024)]
_StopStrings = Annotated[list[_StopString], Field(max_length=64, fail_fast=True)]
_StopRegex = Annotated[str, Field(max_length=256), AfterValidator(check_stop_regex)]
_StopRegexes = Annotated[list[_StopRegex], Field(max_length=8, fail_fast=True)]
_BadWord = Annotated[str, Field(min_length=1, max_length=256)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_LogitBias = Annotated[dict[int, _Bias], Field(max_length=_MAX_LOGIT_BIASES)]


def _string_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_integer_keys(logit_bias: Any) -> object:
    """Turn the keys of `logit_bias` into token ids, since a JSON object's keys are strings."""
    if not isinstance(logit_bias, dict):
        return logit_bias
    if len(logit_bias) > _MAX_LOGIT_BIASES:
        raise ValueError(f"has more than {_MAX_LOGIT_BIASES} entries")
    if any(isinstance(key, str) and len(key) > _MAX_TOKEN_ID_CHARACTERS for key in logit_bias):
        raise ValueError("its keys must be token ids")
    try:
        return {int(token_id): bias for token_id, bias in logit_bias.items()}
    except ValueError as error:
        raise ValueError("its keys must be token ids") from error


class JsonSchemaFormat(StrictModel):
    """The JSON schema that a reply must match."""

    # These show that the schema itself stands where its wrapper should.
    unsupported_fields = dict.fromkeys(
        ("type", "properties", "items", "anyOf", "enum", "$ref"),
        Unsupported(("json_schema",), "put the schema in the field schema"),
    )

    document: Document = Field({"type": "object"}, alias="schema")

    @classmethod
    def is_ignorable(cls, name: str, value: object) -> bool:
        return name in ("name", "description", "strict")  # Every schema is enforced.


class ResponseFormat(StrictModel):
    """The form of a reply: free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        needs_schema = self.type == "json_schema"
        has_schema = self.json_schema is not None
        if needs_schema != has_schema:
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self


class Options(StrictModel):
    """The options for one prompt. `preprocess/defaults.py` fills in those that are None."""

    unsupported_fields = GENERATION_FIELDS
    clamps_max_tokens: ClassVar[bool] = False  # whether it is cut to fit, instead of being refused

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
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Annotated[_LogitBias, BeforeValidator(_with_integer_keys)] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        _StopStrings, BeforeValidator(_string_as_list, json_schema_input_type=str | _StopStrings)
    ] = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_regex: Annotated[
        _StopRegexes, BeforeValidator(_string_as_list, json_schema_input_type=str | _StopRegexes)
    ] = []
    stop_token_ids: list[int] = Field([], max_length=256, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    priority: Priority = 0
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: Document | None = None
    regex: _GrammarSource | None = None
    ebnf: _GrammarSource | None = None
    lark: _GrammarSource | None = None
    structural_tag: Document | None = None
    choices: list[str] | None = Field(None, min_length=1, max_length=4096, fail_fast=True)
    allowed_token_ids: list[int] | None = Field(
        None, min_length=1, max_length=_MAX_ALLOWED_TOKENS, fail_fast=True
    )
    bad_words: list[_BadWord] = Field([], max_length=_MAX_BAD_WORDS, fail_fast=True)
    # Only the prompt's last tokens are kept: so many, or with -1 as many as leave room to answer.
    truncate_prompt_tokens: int | None = Field(None, ge=-1, le=MAX_TOKEN_IDS)
    add_special_tokens: bool | None = None  # By default only plain text gets them.
    # A name by which `/abort_request` finds the request.
    rid: Any = Field(None, validation_alias=AliasChoices("rid", "request_id"))

    @classmethod
    def restate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return synonyms.with_constraint(fields)

    @classmethod
    def check_unknown(cls, name: str, value: object) -> None:
        if name not in GENERATION_FIELDS and (meant := likely_meant(name)):
            raise FieldError(
                name, f"there is no such field: did you mean {meant}?", "unknown_parameter"
            )
        super().check_unknown(name, value)

    @property
    def wants_prompt_tokens(self) -> bool:
        """Return whether the reply's first chunk is to have an `Echo`."""
        return self.echo or self.wants_prompt_logprobs

    @property
    def prompt_top_logprobs(self) -> int:
        """Return how many of the likeliest tokens are listed at each position of the prompt."""
        return self.top_logprobs

    @property
    def wants_prompt_logprobs(self) -> bool:
        """Return whether the prompt's own tokens are to be scored."""
        return self.echo

    @property
    def constraint_fields(self) -> list[str]:
        """Return the names of the structured-output fields that are set."""
        names = [
            name
            for name in ("json_schema", "regex", "ebnf", "lark", "structural_tag", "choices")
            if getattr(self, name) is not None
        ]
        if self.response_format.type != "text":
            names.append("response_format")
        return names

    def grammar_part(self) -> GrammarPart | None:
        """Return the regex, EBNF grammar or JSON schema that the text must match, if any."""
        if self.regex:
            return GrammarPart(kind="regex", source=self.regex, field="regex")
        if self.ebnf:
            return GrammarPart(kind="ebnf", source=self.ebnf, field="ebnf")
        if self.json_schema is not None:
            return schema_part(self.json_schema, "json_schema")
        if schema_format := self.response_format.json_schema:
            return schema_part(schema_format.document, "response_format.json_schema.schema")
        if self.response_format.type == "json_object":
            return schema_part({"type": "object"}, "response_format")
        return None

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        fields = self.constraint_fields
        if len(fields) > 1:
            raise invalid(fields[0], f"cannot be combined with {fields[1]}")
        if sum(map(len, self.choices or ())) > MAX_DOCUMENT_BYTES:
            raise invalid("choices", f"has more than {MAX_DOCUMENT_BYTES} characters")
        return self


class SingleChoiceOptions(Options):
    """The options of a dialect whose reply has one choice, and no logprobs."""

    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "max_output_tokens")
    )

    @classmethod
    def is_ignorable(cls, name: str, value: object) -> bool:
        return name == "logprobs" and value is False

    @model_validator(mode="after")
    def _refuse_what_has_no_place(self) -> Self:
        for name, neutral_value in {"n": 1, "echo": False, "top_logprobs": 0}.items():
            if getattr(self, name) != neutral_value:
                raise invalid(name, "is not supported here: use /v1/chat/completions")
        return self


def schema_part(schema: dict[str, Any], field: str) -> GrammarPart:
    """Return the grammar part for a JSON schema. Errors in compiling it will name `field`."""
    return GrammarPart(kind="json_schema", source=orjson.dumps(schema).decode(), field=field)
