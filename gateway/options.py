"""What a caller may ask for, through any front door, and what each gap is filled with."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from splitserve.checkpoint import read_json
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.request import Params

M = TypeVar("M", bound=BaseModel)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Checked(BaseModel):
    """Null means absent, and no value is coerced to another type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Options(Checked):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_as_list)] = (
        Field([], max_length=64)
    )
    ignore_eos: bool = False
    cache_salt: str | None = Field(None, max_length=1024)


def parse(kind: type[M], fields: object) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            reason = "this field is not supported"
        raise InvalidRequestError(f"{field or 'the request'}: {reason}", field or None) from error


class Defaults:
    """The model's own settings, from `generation_config.json`."""

    def __init__(self, folder: Path, tokenizer_end: int | None) -> None:
        path = folder / "generation_config.json"
        settings = read_json(path) if path.is_file() else {}
        sampling = {name: settings.get(name) for name in ("temperature", "top_p", "top_k")}
        if settings.get("do_sample") is False:
            sampling["temperature"] = 0
        try:
            own = parse(Options, sampling).model_dump(exclude_unset=True)
        except InvalidRequestError as error:
            raise StartupError(f"cannot use {path}: {error}") from error
        self._sampling: Mapping[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, **own}
        ends = [settings.get("eos_token_id"), read_json(folder / "config.json").get("eos_token_id")]
        listed = (end if isinstance(end, list) else [end] for end in (*ends, tokenizer_end))
        self.end_tokens = frozenset(end for each in listed for end in each if end is not None)
        self.unapplied = sorted(
            name
            for name, neutral in _UNAPPLIED.items()
            if settings.get(name) not in (None, neutral)
        )

    def resolve(self, options: Options, max_tokens: int) -> Params:
        chosen = {**self._sampling, **options.model_dump(exclude_none=True)}
        return Params(
            max_tokens=max_tokens,
            temperature=chosen["temperature"],
            top_p=chosen["top_p"],
            top_k=max(0, chosen["top_k"]),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            end_tokens=frozenset() if options.ignore_eos else self.end_tokens,
        )


_UNAPPLIED = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0, "num_beams": 1}
