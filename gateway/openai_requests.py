"""The bodies of OpenAI's requests. A field that would change the answer is honoured or refused."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, model_validator

from splitserve.errors import InvalidRequestError
from splitserve.gateway.options import Checked, Options
from splitserve.gateway.pipeline import Chat, Prompt

# Fields that are not implemented, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "presence_penalty": (0, 0.0),
    "frequency_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "min_p": (0, 0.0),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
}
# Fields that have no bearing on the answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


def _text_content(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if isinstance(part, dict) and part.get("type") != "text":
            raise ValueError(f"only text is supported, not a part of type {part.get('type')!r}")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise ValueError("must be a string or a list of text parts")
    return "\n".join(part["text"] for part in parts)


def _one_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        return prompt
    raise ValueError("must be one string or one list of token ids")


class Message(Checked):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, PlainValidator(_text_content)]
    name: str | None = None
    # Clients send a reply back as they got it, with these empty.
    annotations: list[object] = Field([], max_length=0)
    tool_calls: list[object] = Field([], max_length=0)

    @model_validator(mode="before")
    @classmethod
    def _allow_an_empty_reply(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") == "assistant":
            return {**fields, "content": fields.get("content") or ""}
        return fields

    def for_template(self) -> dict[str, str]:
        # Most templates do not know the developer role, and would drop its message.
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(include={"content", "name"}, exclude_none=True), "role": role}


class Conversation(Checked):
    messages: list[Message] = Field(min_length=1)

    def to_prompt(self) -> Prompt:
        return Chat([message.for_template() for message in self.messages])


class StreamOptions(Checked):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Options):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_inert_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in fields.keys() & _NEUTRAL.keys():
            value = fields[name]
            if not any(
                type(value) is type(one) and value == one for one in (None, *_NEUTRAL[name])
            ):
                raise InvalidRequestError(f"{name}: this value is not supported", name)
        return {
            name: fields[name] for name in fields if name not in _NEUTRAL and name not in _IGNORED
        }

    def to_prompt(self) -> Prompt:
        raise NotImplementedError


class ChatBody(Conversation, Body):
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _prefer_the_newer_limit(self) -> "ChatBody":
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionBody(Body):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]
    max_tokens: int | None = Field(16, ge=1)

    def to_prompt(self) -> Prompt:
        return self.prompt
