"""The bodies of HTTP requests. A field that would change the answer is honoured or refused."""

from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from splitserve.gateway.checked import Checked, invalid
from splitserve.gateway.conversation import Conversation
from splitserve.gateway.options import Options
from splitserve.gateway.planner import Prompt
from splitserve.request import MAX_TOP_LOGPROBS

# Fields that are not implemented, with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "modalities": ["text"],
    "no_stop_trim": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "suffix": "",
    "verbosity": "medium",
}
# Fields that have no bearing on the answer.
_IGNORED = {
    "metadata", "prediction", "prompt_cache_key", "prompt_cache_retention", "rid",
    "safety_identifier", "service_tier", "store", "user",
}  # fmt: skip
_Prompts = str | list[int] | list[str] | list[list[int]]


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _prompts(prompt: Any) -> _Prompts:
    if isinstance(prompt, str) or _are_ids(prompt):
        return prompt  # type: ignore[no-any-return]
    if isinstance(prompt, list) and all(isinstance(p, str) or _are_ids(p) for p in prompt):
        return prompt
    raise ValueError("must be a string or a list of token ids, or a list of either")


class ForModel(Checked):
    model: str | None = None


class StreamOptions(Checked):
    include_usage: bool = False

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name == "include_obfuscation" or (name, value) == ("continuous_usage_stats", False)


class Body(ForModel, Options):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name in _IGNORED or _NEUTRAL.get(name) == value


class ChatBody(Conversation, Body):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        return [self]

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.echo:
            raise invalid("echo", "only /v1/completions gives the prompt back")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionBody(Body):
    prompt: Annotated[_Prompts, PlainValidator(_prompts, json_schema_input_type=_Prompts)]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return super().is_inert(name, value) or (name == "logprobs" and value is False)

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return given if isinstance(given, list) and given and not _are_ids(given[:1]) else [given]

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
    tokens: list[int]
    skip_special_tokens: bool = True
