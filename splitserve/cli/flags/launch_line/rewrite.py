"""Turns the words of a launch line into words that have only the command's own flags."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from splitserve.cli.flags.launch_line import foreign
from splitserve.cli.flags.launch_line.config_file import read_config_file
from splitserve.cli.flags.launch_line.convert import CONVERTERS
from splitserve.cli.flags.launch_line.flag import Flag
from splitserve.cli.flags.launch_line.known_flags import KnownFlags, describe_unknown, is_flag
from splitserve.errors import StartupError


class Rewritten(NamedTuple):
    """A launch line in our own flags."""

    words: list[str]
    ignored: list[str]  # the names of the flags that were accepted, but have no effect


def rewrite(words: Sequence[str], known: KnownFlags) -> Rewritten:
    """Return the words after a command's name in our own flags, or raise `StartupError`."""
    flags = _with_config_files(_read_words(words, known), known)
    flags = _merge_keys(_drop_overruled(flags, known))
    _check_model_is_not_swallowed(flags)
    rewritten = Rewritten(words=[], ignored=[])
    for flag in flags:
        if _is_ignored(flag):
            rewritten.ignored.append(flag.name)
        elif flag.name not in foreign.ALWAYS_ON:
            for own_flag in _translate(flag, known):
                rewritten.words.extend(_write(own_flag))
    return rewritten


def _read_words(words: Sequence[str], known: KnownFlags) -> list[Flag]:
    """Group words into flags with their values. A word that belongs to no flag is the model."""
    flags: list[Flag] = []
    models = []
    num_wanted = 0  # how many more values the last flag can take
    for word in words:
        if is_flag(word):
            spelling, equals, value = word.partition("=")
            name = known.resolve(spelling)
            if name is None:
                raise StartupError(describe_unknown(spelling, known.spellings()))
            flags.append(Flag(name, (value,) if equals else ()))
            arity = 0 if equals else known.arity(name)
            num_wanted = len(words) if arity == "*" else arity
        elif num_wanted:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
            num_wanted -= 1
        else:
            models.append((word, f"after {flags[-1].name}" if flags else "before the flags"))
    if len(models) + any(flag.name == "--model" for flag in flags) > 1:
        # The word is not quoted, since it may be a key.
        raise StartupError(f"there is a word too many {models[-1][1]}, or the model is given twice")
    return [*(Flag("--model", (model,)) for model, _ in models), *flags]


def _with_config_files(given: list[Flag], known: KnownFlags) -> list[Flag]:
    """Put the flags of each --config first. Later files, and then the given flags, replace them."""
    paths = [path for flag in given if flag.name == "--config" for path in flag.values]
    flags: list[Flag] = []
    for layer in (*(read_config_file(path, known) for path in paths), given):
        names = {flag.name for flag in layer}
        flags = [flag for flag in flags if flag.name not in names] + layer
    return flags


def _drop_overruled(flags: list[Flag], known: KnownFlags) -> list[Flag]:
    """Apply each --no-FLAG, and keep only the last list of served names."""
    kept: list[Flag] = []
    for flag in flags:
        is_negation = flag.name.startswith("--no-")
        if known.arity(flag.name) == 0 and flag.values:
            raise StartupError(f"{flag.name} takes no value")
        if is_negation or flag.name == "--served-model-name":
            overruled = flag.name.replace("--no-", "--")
            kept = [earlier for earlier in kept if earlier.name != overruled]
        if not is_negation:
            kept.append(flag)
    return kept


def _merge_keys(flags: list[Flag]) -> list[Flag]:
    """Put the value of each --FLAG.KEY into the JSON object of --FLAG."""
    merged = [flag for flag in flags if "." not in flag.name]
    for flag in flags:
        name, *keys = flag.name.split(".")
        if not keys:
            continue
        if not flag.values:
            raise StartupError(f"{flag.name!r} needs a value")
        earlier = [other for other in merged if other.name == name]
        whole = earlier[-1].json_object() if earlier else {}
        _set_key(whole, keys, flag.values[0])
        merged = [other for other in merged if other.name != name]
        merged.append(Flag(name, (json.dumps(whole),)))
    return merged


def _set_key(target: dict[str, Any], keys: list[str], text: str) -> None:
    """Set a key, which may be nested, to the text's JSON value, or else to the text itself."""
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    try:
        target[keys[-1]] = json.loads(text)
    except (ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            raise StartupError(f"the value for {keys[-1]!r} is not JSON") from None
        target[keys[-1]] = text


def _check_model_is_not_swallowed(flags: list[Flag]) -> None:
    """Refuse a line such as `--served-model-name NAME MODEL`, which would serve the default model.

    Other flags with several values fail on a model's name, but these take any word.
    """
    if any(flag.name == "--model" for flag in flags):
        return
    for name, values in flags:
        if len(values) > 1 and name in ("--served-model-name", "--api-key", *foreign.IGNORED):
            raise StartupError(f"{name} takes every word up to the next flag: give the model first")


def _is_ignored(flag: Flag) -> bool:
    """Return whether a flag has no effect here. Raise if it asks for something that we lack."""
    if flag.name in foreign.REFUSED:
        harmless = foreign.HARMLESS_VALUES.get(flag.name, ())
        if any(value in harmless for value in flag.values):
            return True
        exception = f", except as {' or '.join(harmless)}" if harmless else ""
        raise StartupError(
            f"{flag.name} is not implemented{exception}: {foreign.REFUSED[flag.name]}"
        )
    return flag.name in foreign.IGNORED or None in _own_values(flag)


def _translate(flag: Flag, known: KnownFlags) -> list[Flag]:
    own_flags = CONVERTERS[flag.name].convert(flag) if flag.name in CONVERTERS else [flag]
    if not all(known.is_own(own_flag.name) for own_flag in own_flags):
        raise StartupError(describe_unknown(flag.name, known=()))
    return own_flags


def _own_values(flag: Flag) -> list[str | None]:
    """Return a flag's values as we spell them. None stands for the default."""
    renamed = foreign.RENAMED_VALUES.get(flag.name, {})
    return [renamed.get(value.lower(), value) for value in flag.values]


def _write(flag: Flag) -> list[str]:
    """Return a flag's words. With =, a value that begins with a dash stays a value."""
    return [f"{flag.name}={value}" for value in _own_values(flag)] or [flag.name]
