"""Fills in the sampling parameters that a request leaves out.

A missing value comes from the model's `generation_config.json`, or else is one that has no effect.
"""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from splitserve.errors import InvalidRequestError, StartupError
from splitserve.gateway.budget import charge
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.checkpoint import read_json
from splitserve.request import SamplingParams

# The parameters that a model can give a default for, each with the value that has no effect.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# The same for settings that are not implemented.
_UNSUPPORTED_NEUTRAL = {"no_repeat_ngram_size": 0, "num_beams": 1}
_MEMORY_PER_ENTRY = 100  # of `logit_bias` or `stop_token_ids`. A prompt's choices share them.


class SamplingDefaults:
    """A model's default sampling parameters, and its end-of-sequence tokens."""

    def __init__(self, folder: Path, tokenizer_end_token: int | None, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        path = folder / "generation_config.json"
        generation_config = read_json(path) if path.is_file() else {}
        try:
            self._sampling: Mapping[str, Any] = _NEUTRAL | _read_sampling(generation_config)
        except InvalidRequestError as error:
            raise StartupError(f"cannot use {path}: {error}") from error

        model_config = read_json(folder / "config.json")
        end_tokens = [
            *_eos_token_ids(generation_config),
            *_eos_token_ids(model_config),
            tokenizer_end_token,
        ]
        self.end_tokens = frozenset(
            token for token in end_tokens if token is not None and 0 <= token < vocab_size
        )
        self.unsupported_settings = sorted(
            name
            for name, neutral in _UNSUPPORTED_NEUTRAL.items()
            if generation_config.get(name) not in (None, neutral)
        )

    def resolve(
        self, options: Options, max_tokens: int, *, constrained: bool
    ) -> list[SamplingParams]:
        """Return complete sampling parameters for each of the `n` choices.

        The choices differ only in their seeds, and the first is what `n=1` would get.
        """
        for field in ("logit_bias", "stop_token_ids"):
            if not all(0 <= token < self._vocab_size for token in getattr(options, field)):
                raise invalid(field, f"has a token id outside 0 to {self._vocab_size - 1}")
        if options.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is more than max_tokens, which is {max_tokens}")

        num_entries = len(options.logit_bias) + len(options.stop_token_ids)
        charge(_MEMORY_PER_ENTRY * num_entries, "its sampling parameters")
        end_tokens = frozenset(options.stop_token_ids)
        if constrained or not options.ignore_eos:
            end_tokens |= self.end_tokens
        if constrained and not end_tokens:
            raise invalid("stop_token_ids", "a grammar needs an end token, and this model has none")
        # The output must end when its grammar allows nothing more. So with a grammar, `ignore_eos`
        # only puts off the end token for as long as it can.
        min_tokens = max_tokens if constrained and options.ignore_eos else options.min_tokens

        sampling = dict(self._sampling)
        sampling |= options.model_dump(include=set(_NEUTRAL), exclude_none=True)
        sampling["top_k"] = max(0, sampling["top_k"])  # Both -1 and 0 keep every token.
        first = SamplingParams(
            **sampling,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            end_tokens=end_tokens,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=tuple(sorted(options.logit_bias.items())),
            top_logprobs=options.top_logprobs,
        )
        choices = [first]
        for index in range(1, options.n):
            seed = xxhash.xxh3_64_intdigest(b"%d %d" % (first.seed, index))
            choices.append(replace(first, seed=seed))
        return choices


def _read_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling parameters in `generation_config.json`, validated like a request's."""
    sampling = {name: generation_config.get(name) for name in _NEUTRAL}
    if generation_config.get("do_sample") is False:
        sampling["temperature"] = 0
    return parse(Options, sampling).model_dump(exclude_unset=True)


def _eos_token_ids(config: Mapping[str, Any]) -> list[int | None]:
    value = config.get("eos_token_id")
    return value if isinstance(value, list) else [value]
