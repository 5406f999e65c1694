"""Translates the flags whose values have another shape in vLLM than here."""

from collections.abc import Callable
from typing import NamedTuple

from splitserve.cli.flags.launch_line.flag import Flag
from splitserve.cli.flags.launch_line.foreign import Arity
from splitserve.errors import StartupError

_ALGORITHMS = {
    "ngram": "NGRAM",
    "eagle3": "EAGLE3",  # It comes before "eagle", which its name contains.
    "eagle": "EAGLE",
    "medusa": "MEDUSA",
    "draft_model": "STANDALONE",
    "mtp": "NEXTN",
}
_STRUCTURED_OUTPUT_FLAGS = {
    "backend": "--grammar-backend",
    "reasoning_parser": "--reasoning-parser",
}


class Converter(NamedTuple):
    """How many values a flag takes, and the function that returns our flags for it."""

    arity: Arity
    convert: Callable[[Flag], list[Flag]]


def _served_names(flag: Flag) -> list[Flag]:
    aliases = [Flag("--model-aliases", (name,)) for name in dict.fromkeys(flag.values)]
    return [Flag(flag.name, flag.values[:1]), *aliases[1:]]


def _api_keys(flag: Flag) -> list[Flag]:
    """Return --api-key for the first key, and a numbered tenant for each of the others."""
    others = enumerate(list(dict.fromkeys(flag.values))[1:], start=2)
    tenants = [Flag("--tenants", (f"key-{number}={key}",)) for number, key in others]
    return [Flag(flag.name, flag.values[:1]), *tenants]


def _scheduling_policy(flag: Flag) -> list[Flag]:
    if flag.values == ("priority",):
        return [Flag("--schedule-low-priority-values-first", ())]
    return [Flag("--schedule-policy", flag.values)]


def _limit_mm_per_prompt(flag: Flag) -> list[Flag]:
    """Return --max-images for a value such as {"image": 4} or image=4,video=0."""
    if "=" in flag.values[0]:
        limits = dict(pair.partition("=")[::2] for pair in flag.values[0].split(","))
    else:
        limits = flag.json_object()
    limit = limits.get("image")
    count = limit.get("count") if isinstance(limit, dict) else limit
    return [] if count is None else [Flag("--max-images", (str(count),))]


def _lora_modules(flag: Flag) -> list[Flag]:
    """Return --lora-paths for values that are each NAME=PATH, or JSON with a name and a path."""
    named_paths = []
    for value in flag.values:
        if not value.lstrip().startswith("{"):
            named_paths.append(value)
            continue
        match Flag(flag.name, (value,)).json_object():
            case {"name": str(name), "path": str(path)} if "=" not in name:
                named_paths.append(f"{name}={path}")
            case _:
                raise StartupError(f'{flag.name}: the JSON needs a "name" with no =, and a "path"')
    return [Flag("--lora-paths", tuple(named_paths))]


def _speculative_config(flag: Flag) -> list[Flag]:
    """Return our flags for the method, the draft model and the draft's length.

    The other keys only tune the drafts, which cannot change an answer.
    """
    config = flag.json_object()
    model = str(config.get("model") or "")
    method = str(config.get("method") or _implied_method(model)).lower()
    algorithm = _ALGORITHMS.get("mtp" if method.endswith("_mtp") else method)
    if algorithm is None:
        raise StartupError(
            f"{flag.name}: the method {method!r} is not one of {', '.join(_ALGORITHMS)}"
        )
    flags = [Flag("--speculative-algorithm", (algorithm,))]
    if model and algorithm not in ("NGRAM", "NEXTN"):
        flags.append(Flag("--speculative-draft-model-path", (model,)))
    if config.get("num_speculative_tokens") is not None:
        flags.append(Flag("--speculative-num-steps", (str(config["num_speculative_tokens"]),)))
    return flags


def _implied_method(model: str) -> str:
    """Return the method for a config that has none, from the draft model's name."""
    if not model:
        return "mtp"
    return next((method for method in _ALGORITHMS if method in model.lower()), "draft_model")


def _structured_outputs_config(flag: Flag) -> list[Flag]:
    flags = []
    for key, value in flag.json_object().items():
        if key in _STRUCTURED_OUTPUT_FLAGS and value:
            flags.append(Flag(_STRUCTURED_OUTPUT_FLAGS[key], (str(value),)))
        elif value:
            known = " and ".join(_STRUCTURED_OUTPUT_FLAGS)
            raise StartupError(f"{flag.name}: {key!r} is not implemented, only {known} are")
    return flags


CONVERTERS = {
    "--served-model-name": Converter("*", _served_names),
    "--api-key": Converter("*", _api_keys),
    "--scheduling-policy": Converter(1, _scheduling_policy),
    "--limit-mm-per-prompt": Converter(1, _limit_mm_per_prompt),
    "--lora-modules": Converter("*", _lora_modules),
    "--speculative-config": Converter(1, _speculative_config),
    "--structured-outputs-config": Converter(1, _structured_outputs_config),
}
