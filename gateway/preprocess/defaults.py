"""What fills each gap in a request: `generation_config.json`, and then a neutral value."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from splitserve.errors import InvalidRequestError, StartupError
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.checkpoint import read_json
from splitserve.request import SamplingParams

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_UNAPPLIED = {"no_repeat_ngram_size": 0, "num_beams": 1}


class Defaults:
    def __init__(self, folder: Path, tokenizer_end: int | None, vocabulary: int) -> None:
        path, self._vocabulary = folder / "generation_config.json", vocabulary
        settings = read_json(path) if path.is_file() else {}
        sampling = {name: settings.get(name) for name in _NEUTRAL}
        if settings.get("do_sample") is False:
            sampling["temperature"] = 0
        try:
            own = parse(Options, sampling).model_dump(exclude_unset=True)
        except InvalidRequestError as error:
            raise StartupError(f"cannot use {path}: {error}") from error
        self._sampling: Mapping[str, Any] = _NEUTRAL | own
        ends = [settings.get("eos_token_id"), read_json(folder / "config.json").get("eos_token_id")]
        listed = (end if isinstance(end, list) else [end] for end in (*ends, tokenizer_end))
        self.end_tokens = frozenset(
            end for each in listed for end in each if end is not None and 0 <= end < vocabulary
        )
        self.unapplied = sorted(
            name
            for name, neutral in _UNAPPLIED.items()
            if settings.get(name) not in (None, neutral)
        )

    def resolve(
        self, options: Options, max_tokens: int, *, constrained: bool
    ) -> list[SamplingParams]:
        """For each of the `n` choices. The first is what the request would get alone."""
        for field in ("logit_bias", "stop_token_ids"):
            if not all(0 <= token < self._vocabulary for token in getattr(options, field)):
                raise invalid(field, f"has a token id outside 0 to {self._vocabulary - 1}")
        if options.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is more than max_tokens, which is {max_tokens}")
        # A text that its grammar cannot continue must end, so there the end is only put off.
        ignored = options.ignore_eos and not constrained
        end_tokens = frozenset(options.stop_token_ids).union(() if ignored else self.end_tokens)
        if constrained and not end_tokens:
            raise invalid("stop_token_ids", "a grammar needs an end token, and this model has none")
        chosen = {**self._sampling, **options.model_dump(include={*_NEUTRAL}, exclude_none=True)}
        first = SamplingParams(
            **chosen | {"top_k": max(0, chosen["top_k"])},
            max_tokens=max_tokens,
            min_tokens=max_tokens if options.ignore_eos and constrained else options.min_tokens,
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            end_tokens=end_tokens,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=tuple(sorted(options.logit_bias.items())),
            top_logprobs=options.top_logprobs,
        )
        seeds = (xxhash.xxh3_64_intdigest(b"%d %d" % (first.seed, i)) for i in range(1, options.n))
        return [first, *(replace(first, seed=seed) for seed in seeds)]
