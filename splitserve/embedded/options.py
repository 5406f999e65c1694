"""Reads the options of `Engine.generate`: the client's, those of `gen`, and SGLang's."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from splitserve.client import GenerateOptions, image_url
from splitserve.common.meta_info import LogprobsWanted, meta_info
from splitserve.errors import InvalidRequestError
from splitserve.lang.choices import ChoiceMethod
from splitserve.lang.expressions import Gen, gen
from splitserve.lang.gateway_messages import LOGPROB_OPTIONS, logprobs_wanted, typed_finish
from splitserve.reply import Completion

# SGLang's options, for all prompts or for each.
SamplingParams: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_SGLANG_MAX_TOKENS = 128
_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "lora_path": "model",
}
# These are dropped if they have the value here, which asks for nothing, and otherwise refused.
_NOT_IMPLEMENTED = {
    "stream": (False, "call stream or stream_async instead"),
    "video_data": (None, "input is text and images"),
    "audio_data": (None, "input is text and images"),
    "return_hidden_states": (False, "is not implemented"),
    "spaces_between_special_tokens": (True, "is not implemented"),
}


class EngineOptions(GenerateOptions, total=False):
    """The options of an `Engine`'s generation, beyond those of the client."""

    sampling_params: SamplingParams | None
    max_new_tokens: int | None
    lora_path: str | None  # The name of a LoRA adapter.
    schema: Any  # A dict, its JSON, or a pydantic model.
    dtype: type | str | None
    choices_method: ChoiceMethod | None
    return_logprob: bool | None
    logprob_start_len: int | None
    top_logprobs_num: int | None
    return_text_in_logprobs: bool | None


@dataclass(frozen=True, kw_only=True)
class _SglangCompletion(Completion):
    """A completion that can also be read as SGLang's dict, as in `output["text"]`."""

    meta_info: dict[str, Any] = field(compare=False, repr=False)

    def __getitem__(self, key: str) -> Any:
        items = {"text": self.text, "output_ids": list(self.token_ids), "meta_info": self.meta_info}
        return items[key]


@dataclass(frozen=True)
class Settings:
    """What is asked for one prompt."""

    options: dict[str, Any]  # the client's options, and `n`
    logprobs: LogprobsWanted | None
    is_typed: bool  # It has a `dtype`.
    is_sglang: bool  # It was asked for in SGLang's terms, and so is answered in them too.

    @cached_property
    def key(self) -> str:
        """Text that is equal for equal settings, whose prompts can share a request."""
        return hashlib.sha256(repr(self).encode()).hexdigest()  # They may hold images.

    def finish(self, completion: Completion) -> Completion:
        """Return a completion in the form that the caller expects."""
        if self.is_typed:
            completion = replace(completion, finish=typed_finish(completion.finish))
        if not self.is_sglang:
            return completion
        start = self.logprobs.echo_from if self.logprobs else None
        echo = None
        if completion.echo and start is not None:
            echo = replace(completion.echo, tokens=completion.echo.tokens[start:])
        info = meta_info(completion.tokens, echo, completion.finish, self.logprobs)
        return _SglangCompletion(**vars(completion), meta_info=info)


def read_settings(n: Any, keywords: Mapping[str, Any], num_prompts: int) -> list[Settings]:
    """Return the settings of each prompt. Prompts that share `sampling_params` share one object.

    As in SGLang, `sampling_params` may come second, in the place of `n`.
    """
    options = {name: value for name, value in keywords.items() if value is not None}
    params = options.pop("sampling_params", None)
    if params is None and not hasattr(n, "__index__"):
        params = n
    elif n != 1:
        options["n"] = n
    if params is None or isinstance(params, Mapping):
        return [_settings(params, options)] * num_prompts
    if not isinstance(params, list | tuple) or not all(isinstance(one, Mapping) for one in params):
        raise TypeError("after the prompts comes n, or sampling_params: a dict, or a list of dicts")
    if len(params) != num_prompts:
        raise _invalid("sampling_params", f"there are {len(params)} for {num_prompts} prompts")
    return [_settings(one, options) for one in params]


def with_images(settings: list[Settings], is_list: bool) -> list[Settings]:
    """Return each prompt's settings with its own `image_data`, as URLs.

    As in SGLang, a list that goes with a list of prompts has an entry for each of them.
    """
    images = settings[0].options.get("image_data") if settings else None
    if images is None:
        return settings
    if not is_list or not isinstance(images, list | tuple):
        entries = [_as_urls(images)] * len(settings)
    elif len(images) == len(settings):
        entries = list(map(_as_urls, images))
    else:
        raise _invalid("image_data", f"there are {len(images)} for {len(settings)} prompts")
    return [
        replace(one, options=one.options | {"image_data": urls})
        for one, urls in zip(settings, entries, strict=True)
    ]


def _as_urls(images: Any) -> list[str]:
    listed = images if isinstance(images, list | tuple) else [images]
    return [image_url(image) for image in listed if image is not None]


def _settings(params: Mapping[str, Any] | None, keywords: dict[str, Any]) -> Settings:
    """Return the settings for one `sampling_params`, with the keywords on top."""
    defaults = {} if params is None else {"max_tokens": _SGLANG_MAX_TOKENS}
    merged: dict[str, Any] = defaults | _with_our_names(params or {}) | _with_our_names(keywords)
    options = {name: value for name, value in merged.items() if value is not None}
    for name, (neutral, reason) in _NOT_IMPLEMENTED.items():
        if options.pop(name, neutral) != neutral:
            raise _invalid(name, reason)
    if isinstance(options.get("logit_bias"), Mapping):  # SGLang's token ids are text, as in JSON.
        biases = options["logit_bias"].items()
        options["logit_bias"] = {_token_id(key): bias for key, bias in biases}

    logprobs = logprobs_wanted(options)
    options = {name: value for name, value in options.items() if name not in LOGPROB_OPTIONS}
    if logprobs and logprobs.top:
        options["top_logprobs"] = logprobs.top
    if logprobs and logprobs.echo_from is not None:
        options["echo"] = True
    return Settings(
        options=_with_plain_constraint({"n": 1} | options),
        logprobs=logprobs,
        is_typed="dtype" in options,
        is_sglang=params is not None or logprobs is not None,
    )


def _with_our_names(options: Mapping[str, Any]) -> dict[str, Any]:
    for theirs, ours in _OUR_NAMES.items():
        if theirs in options and ours in options:
            raise _invalid(theirs, f"is another name for {ours}: give only one")
    return {_OUR_NAMES.get(name, name): value for name, value in options.items()}


def _token_id(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _with_plain_constraint(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with any `schema`, `dtype` or pydantic model as `gen` would send it."""
    is_model = hasattr(options.get("json_schema"), "model_json_schema")
    if not is_model and not options.keys() & {"schema", "dtype"}:
        return options
    names = options.keys() & {"schema", "dtype", "json_schema", "regex", "stop"}
    try:
        (step,) = gen(**{name: options[name] for name in names}).parts
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(str(error).removeprefix("gen: ")) from None
    assert isinstance(step, Gen)
    return {name: options[name] for name in options.keys() - names} | dict(step.options)


def _invalid(name: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name}: {reason}", name)
