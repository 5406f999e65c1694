"""Mooncake's traces: JSON lines with a time, two lengths, and an id for each block of prompt."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from splitserve.bench.load import Arrivals, Conversation, Load
from splitserve.errors import StartupError

BLOCK_TOKENS = 512
# Each is one token in common vocabularies, so no tokenizer is needed to reach a length.
_COMMON = (
    "the of and to in is it you that he was for on are with as his they be at one have this from"
    " or had by not word but what some we can out other were all there when up use your how said"
    " an each she which do their time if will way about many then them write would like so these"
)
_WORDS = _COMMON.split()


@dataclass(frozen=True)
class Entry:
    timestamp: float  # in milliseconds
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...]


def read(path: Path) -> list[Entry]:
    """In order of time."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"--trace {path}: {error.strerror}") from error
    # By its BOM, if any: PowerShell writes UTF-16.
    text = data.decode(json.detect_encoding(data), errors="replace")
    entries = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if line := line.strip().lstrip("\ufeff"):  # Joined files have a BOM each.
                entries.append(_entry(line))
        except ValueError as error:
            raise StartupError(f"--trace {path}, line {number}: {error}") from error
    if not entries:
        raise StartupError(f"--trace {path} has no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)


def _entry(line: str) -> Entry:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError(f"{line[:40]!r} is not a JSON object")
    for name in ("timestamp", "input_length", "output_length", "hash_ids"):
        if name not in row:
            raise ValueError(f"{name} is missing")
    timestamp, ids = row["timestamp"], row["hash_ids"]
    if type(timestamp) not in (int, float) or not 0 <= timestamp < 2**63:
        raise ValueError(f"timestamp is {json.dumps(timestamp)}, not a number of milliseconds")
    prompt = _whole("input_length", row["input_length"], least=1)
    reply = _whole("output_length", row["output_length"], least=0)
    if not isinstance(ids, list):
        raise ValueError("hash_ids is not a list")
    if len(ids) != (blocks := math.ceil(prompt / BLOCK_TOKENS)):
        raise ValueError(
            f"input_length {prompt} needs {blocks} hash_ids, one for each {BLOCK_TOKENS} tokens,"
            f" and has {len(ids)}"
        )
    return Entry(timestamp, prompt, reply, tuple(_whole("a hash id", each) for each in ids))


def _whole(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or abs(value) >= 2**64 or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} is {json.dumps(value)}, not a whole number{bound}")
    return value


def replay(entries: list[Entry], time_scale: float, length_scale: float) -> Load:
    # One prompt at a time: those of a whole trace can take gigabytes.
    def arrive(seed: str) -> Iterator[tuple[float, Conversation]]:
        for entry in entries:
            second = (entry.timestamp - entries[0].timestamp) / 1e3 * time_scale
            tokens = max(1, round(entry.output_length * length_scale))
            yield second, Conversation((_prompt(entry, length_scale, seed),), tokens)

    return Load("trace", len(entries), lambda seed: Arrivals(arrive(seed)))


def _prompt(entry: Entry, scale: float, seed: str) -> str:
    words: list[str] = []
    for index, block in enumerate(entry.hash_ids):
        tokens = min(BLOCK_TOKENS, entry.input_length - index * BLOCK_TOKENS)
        words += Random(f"{seed} {block}").choices(_WORDS, k=max(1, round(tokens * scale)))
    return " ".join(words)
