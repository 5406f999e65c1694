"""The body of SGLang's `/generate`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from splitserve.common.meta_info import LogprobsWanted
from splitserve.gateway.api.openai.requests import Prompts, are_ids, check_prompts
from splitserve.gateway.preprocess.preprocessor import Prompt, PromptInput
from splitserve.gateway.schema.base import StrictModel, invalid
from splitserve.gateway.schema.options import Options
from splitserve.request import MAX_CHOICES, MAX_TOP_LOGPROBS

# Fields that are not implemented, with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "return_hidden_states": False,
    "spaces_between_special_tokens": True,
    "priority": 0,
}
_Prompts = Annotated[Prompts, PlainValidator(check_prompts, json_schema_input_type=Prompts)]


class SamplingParams(Options):
    max_tokens: int | None = Field(128, ge=0, alias="max_new_tokens")
    min_tokens: int = Field(0, ge=0, alias="min_new_tokens")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, alias="sampling_seed")

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return _NEUTRAL.get(name) == value

    @model_validator(mode="after")
    def _refuse_logprobs(self) -> Self:
        for name in {"echo", "top_logprobs"} & self.model_fields_set:
            raise invalid(f"sampling_params.{name}", "use return_logprob instead")
        return self


def _as_list(value: object) -> object:
    return [value] if isinstance(value, dict) else value


class GenerateBody(StrictModel):
    text: _Prompts | None = None
    input_ids: _Prompts | None = None
    # One for all prompts, or one for each.
    sampling_params: Annotated[
        list[SamplingParams],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_as_list, json_schema_input_type=SamplingParams | list[SamplingParams]),
    ] = Field(default_factory=lambda: [SamplingParams.model_validate({})])
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int | None = Field(None, ge=-1, lt=2**31)
    top_logprobs_num: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    return_text_in_logprobs: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    # An adapter's name: one for all prompts, or one for each.
    lora_path: str | Annotated[list[str | None], Field(max_length=MAX_CHOICES)] | None = None

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name in ("rid", "log_metrics") or _NEUTRAL.get(name) == value

    @property
    def is_batch(self) -> bool:
        given: Any = self.input_ids if self.text is None else self.text
        return isinstance(given, list) and not are_ids(given[:1])

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.input_ids if self.text is None else self.text
        return given if self.is_batch else [given]

    @property
    def logprobs(self) -> LogprobsWanted | None:
        start = self.logprob_start_len
        if start is None:  # If nothing is generated, only the prompt's can be meant.
            start = 0 if all(each.max_tokens == 0 for each in self.sampling_params) else -1
        wanted = start, self.top_logprobs_num, self.return_text_in_logprobs
        return LogprobsWanted(*wanted) if self.return_logprob else None

    @property
    def asks(self) -> list[PromptInput]:
        prompts, logprobs = self.prompts, self.logprobs or LogprobsWanted()
        common: Any = {"top_logprobs": logprobs.top, "echo": logprobs.echo_from is not None}
        if self.cache_salt is not None:
            common["cache_salt"] = self.cache_salt
        options = [each.model_copy(update=common) for each in self.sampling_params]
        options *= len(prompts) // len(options)
        if (names := self.lora_path) is not None:
            listed = [names] * len(prompts) if isinstance(names, str) else names
            options = [
                o.model_copy(update={"model": n}) for o, n in zip(options, listed, strict=True)
            ]
        return [
            PromptInput(*each, logprobs.echo_from or 0)
            for each in zip(prompts, options, strict=True)
        ]

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise invalid("text", "give either text or input_ids")
        field, kind = ("input_ids", list) if self.text is None else ("text", str)
        if not all(isinstance(prompt, kind) for prompt in self.prompts):
            raise invalid(field, "must be text in text, and token ids in input_ids")
        if len(self.sampling_params) not in (1, len(self.prompts)):
            raise invalid("sampling_params", "must be one object, or one for each prompt")
        if isinstance(self.lora_path, list) and len(self.lora_path) != len(self.prompts):
            raise invalid("lora_path", "must be one name, or one for each prompt")
        return self
