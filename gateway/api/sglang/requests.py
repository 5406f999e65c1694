"""The body of SGLang's `/generate`."""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, WithJsonSchema, model_validator

from splitserve.common.meta_info import LogprobsWanted
from splitserve.gateway.budget import checkpoint
from splitserve.gateway.preprocess.preprocessor import Prompt, PromptInput
from splitserve.gateway.schema.base import Priority, StrictModel, invalid
from splitserve.gateway.schema.generation_fields import GENERATION_FIELDS
from splitserve.gateway.schema.images import ImageSource, as_url, with_images
from splitserve.gateway.schema.options import Options
from splitserve.gateway.schema.prompts import Prompts, is_batch
from splitserve.request import MAX_CHOICES, MAX_TOP_LOGPROBS

_IMAGE_DATA_SCHEMA = {"type": ["string", "array", "null"]}


class SamplingParams(Options):
    """The options for one prompt, with SGLang's names and defaults."""

    max_tokens: int | None = Field(
        128, ge=0, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    min_tokens: int = Field(0, ge=0, validation_alias=AliasChoices("min_new_tokens", "min_tokens"))
    seed: int | None = Field(
        None, ge=-(2**63), lt=2**64, validation_alias=AliasChoices("sampling_seed", "seed")
    )

    @model_validator(mode="after")
    def _refuse_logprobs(self) -> Self:
        for name in ("echo", "top_logprobs"):
            if name in self.model_fields_set:
                raise invalid(f"sampling_params.{name}", "use return_logprob instead")
        return self


def _object_as_list(value: object) -> object:
    return [value] if isinstance(value, dict) else value


def _read_images(entry: object, path: str) -> list[ImageSource]:
    """Return the images of one prompt, which has none, one or a list of them."""
    if isinstance(entry, list):
        return [_read_image(item, f"{path}.{index}") for index, item in enumerate(entry)]
    return [] if entry is None else [_read_image(entry, path)]


def _read_image(image: object, path: str) -> ImageSource:
    checkpoint()
    match image:
        case str(url) | {"url": str(url)}:
            return ImageSource(as_url(url), path)
    raise invalid(path, "must be a URL, or a file in base64")


class GenerateBody(StrictModel):
    """A request to continue one or more prompts, given as either `text` or `input_ids`.

    `sampling_params` and `lora_path` (an adapter's name) are one for all prompts, or one for each.
    So is `image_data`, which has a URL or base64 for each of the model's placeholders in a text.
    """

    unsupported_fields = GENERATION_FIELDS

    text: Prompts | None = None
    input_ids: Prompts | None = None
    image_data: Annotated[Any, WithJsonSchema(_IMAGE_DATA_SCHEMA)] = None
    sampling_params: Annotated[
        list[SamplingParams],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(
            _object_as_list, json_schema_input_type=SamplingParams | list[SamplingParams]
        ),
    ] = Field(default_factory=lambda: [SamplingParams.model_validate({})])
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int | None = Field(None, ge=-1, lt=2**31)
    top_logprobs_num: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    return_text_in_logprobs: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    priority: Priority | None = None
    lora_path: str | Annotated[list[str | None], Field(max_length=MAX_CHOICES)] | None = None
    rid: Any = None  # a name by which `/abort_request` finds the request

    @property
    def is_batch(self) -> bool:
        """Return whether the request has a list of prompts, even a list of one."""
        return is_batch(self._text_or_ids())

    @property
    def prompts(self) -> list[Prompt]:
        """Return the prompts as a list, whether or not the request is a batch."""
        text_or_ids = self._text_or_ids()
        return list(text_or_ids) if self.is_batch else [text_or_ids]

    @property
    def logprobs(self) -> LogprobsWanted | None:
        """Return which logprobs the reply is to have, if any."""
        if not self.return_logprob:
            return None
        start = self.logprob_start_len
        if start is None:
            # If nothing is generated, only the prompt's logprobs can be meant.
            only_scores = all(params.max_tokens == 0 for params in self.sampling_params)
            start = 0 if only_scores else -1
        return LogprobsWanted(
            start=start, top=self.top_logprobs_num, with_text=self.return_text_in_logprobs
        )

    def prompt_inputs(self) -> list[PromptInput]:
        """Return each prompt with its options.

        These are its `sampling_params`, with the logprob settings, `cache_salt`, `priority` and
        `lora_path` from the top level of the body.
        """
        prompts = self._prompts_with_images()
        logprobs = self.logprobs or LogprobsWanted()
        overrides: dict[str, Any] = {
            "top_logprobs": logprobs.top,
            "echo": logprobs.echo_from is not None,
        }
        if self.cache_salt is not None:
            overrides["cache_salt"] = self.cache_salt
        if self.priority is not None:
            overrides["priority"] = self.priority
        all_options = [params.model_copy(update=overrides) for params in self.sampling_params]
        if len(all_options) == 1:
            all_options *= len(prompts)
        if self.lora_path is not None:
            names = self.lora_path
            all_names = [names] * len(prompts) if isinstance(names, str) else names
            all_options = [
                options.model_copy(update={"model": name})
                for options, name in zip(all_options, all_names, strict=True)
            ]
        return [
            PromptInput(prompt, options, echo_from=logprobs.echo_from or 0)
            for prompt, options in zip(prompts, all_options, strict=True)
        ]

    def _prompts_with_images(self) -> list[Prompt]:
        prompts: list[Any] = self.prompts
        data = self.image_data
        if not data:
            return prompts
        if self.text is None:
            raise invalid("image_data", "needs text, and not input_ids")
        if not self.is_batch or not isinstance(data, list):
            images = _read_images(data, "image_data")
            return [with_images(prompt, images) for prompt in prompts]
        if len(data) != len(prompts):
            raise invalid("image_data", "must be one image, or an entry for each prompt")
        return [
            with_images(prompt, _read_images(entry, f"image_data.{index}"))
            for index, (prompt, entry) in enumerate(zip(prompts, data, strict=True))
        ]

    def _text_or_ids(self) -> Any:
        return self.input_ids if self.text is None else self.text

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        has_text = self.text is not None
        has_ids = self.input_ids is not None
        if has_text == has_ids:
            raise invalid("text", "give either text or input_ids")
        prompts = self.prompts
        prompt_type = str if has_text else list
        if not all(isinstance(prompt, prompt_type) for prompt in prompts):
            field = "text" if has_text else "input_ids"
            raise invalid(field, "must be text in text, and token ids in input_ids")
        if len(self.sampling_params) not in (1, len(prompts)):
            raise invalid("sampling_params", "must be one object, or one for each prompt")
        if isinstance(self.lora_path, list) and len(self.lora_path) != len(prompts):
            raise invalid("lora_path", "must be one name, or one for each prompt")
        return self
