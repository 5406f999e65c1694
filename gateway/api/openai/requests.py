"""The bodies of HTTP requests. A field that would change the answer is honoured or refused."""

from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from splitserve.gateway.preprocess.preprocessor import Prompt
from splitserve.gateway.schema.base import MAX_TOKEN_IDS, StrictModel, invalid
from splitserve.gateway.schema.conversation import Conversation, Function
from splitserve.gateway.schema.options import Options
from splitserve.request import MAX_CHOICES, MAX_TOP_LOGPROBS

# Fields that are not implemented, with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "modalities": ["text"],
    "priority": 0,
    "return_hidden_states": False,
    "return_token_ids": False,
    "separate_reasoning": True,
    "spaces_between_special_tokens": True,
    "stream_reasoning": True,
    "suffix": "",
    "verbosity": "medium",
}
# Fields that have no bearing on the answer.
_IGNORED = {
    "metadata", "prediction", "prompt_cache_key", "prompt_cache_retention", "rid",
    "safety_identifier", "service_tier", "store", "user",
}  # fmt: skip
Prompts = str | list[int] | list[str] | list[list[int]]


def are_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def check_prompts(prompt: Any) -> Prompts:
    if isinstance(prompt, str) or are_ids(prompt):
        return prompt  # type: ignore[no-any-return]
    if isinstance(prompt, list) and len(prompt) > MAX_CHOICES:
        raise ValueError(f"must be token ids, or at most {MAX_CHOICES} prompts")
    if isinstance(prompt, list) and all(isinstance(p, str) or are_ids(p) for p in prompt):
        return prompt
    raise ValueError("must be a string or a list of token ids, or a list of either")


class ForModel(StrictModel):
    model: str | None = None


class StreamOptions(StrictModel):
    include_usage: bool = False

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name == "include_obfuscation" or (name, value) == ("continuous_usage_stats", False)


class Body(Options):
    lora_path: str | None = None  # SGLang's way to name an adapter
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include_stop_str_in_output: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name in _IGNORED or _NEUTRAL.get(name) == value

    @model_validator(mode="after")
    def _prefer_other_names(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        self.model = self.lora_path or self.model
        self.no_stop_trim |= self.include_stop_str_in_output
        return self


class ChatBody(Conversation, Body):
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    # OpenAI's older names for `tools` and `tool_choice`. With them, a reply has the older shape.
    functions: list[Function] = Field([], max_length=512, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _read_functions_as_tools(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("functions"), list):
            return fields
        if fields.get("tools"):
            raise invalid("functions", "cannot be combined with tools")
        newer, choice = dict(fields), fields.get("function_call")
        newer["tools"] = [{"function": function} for function in fields["functions"]]
        newer["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
        newer.pop("function_call", None)
        return {name: own for name, own in newer.items() if own is not None} | {
            "parallel_tool_calls": False
        }

    @property
    def prompts(self) -> list[Prompt]:
        return [self]

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.echo:
            raise invalid("echo", "only /v1/completions gives the prompt back")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        return self


class CompletionBody(Body):
    prompt: Annotated[Prompts, PlainValidator(check_prompts, json_schema_input_type=Prompts)]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return super().is_inert(name, value) or (name == "logprobs" and value is False)

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return given if isinstance(given, list) and given and not are_ids(given[:1]) else [given]

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.top_logprobs:
            raise invalid("top_logprobs", "is for chat: here, give the number as logprobs")
        self.top_logprobs = self.logprobs or 0
        return self


class TokenizeText(ForModel):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ForModel, Conversation):
    pass


class Detokenize(ForModel):
    tokens: list[int] = Field(max_length=MAX_TOKEN_IDS, fail_fast=True)
    skip_special_tokens: bool = True
