"""Reads request traces in Mooncake's format, and turns them into a load."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from splitserve.bench.load import Arrivals, Conversation, Load
from splitserve.common.arithmetic import ceil_div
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
    """One request of a trace."""

    timestamp: float  # in milliseconds
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...]  # one for each block of the prompt; equal ids mean equal text


def read(path: Path) -> list[Entry]:
    """Return the requests in a trace file, in order of time."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"--trace {path}: {error.strerror}") from error
    # PowerShell writes UTF-16, with a BOM.
    text = data.decode(json.detect_encoding(data), errors="replace")
    entries = []
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        line = line.strip().lstrip("\ufeff")  # Files that were joined have a BOM each.
        if not line:
            continue
        try:
            entries.append(_parse_entry(line))
        except ValueError as error:
            raise StartupError(f"--trace {path}, line {number}: {error}") from error
    if not entries:
        raise StartupError(f"--trace {path} has no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)


def _parse_entry(line: str) -> Entry:
    """Parse one line, or raise ValueError with what is wrong with it."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError(f"{line[:40]!r} is not a JSON object")
    for name in ("timestamp", "input_length", "output_length", "hash_ids"):
        if name not in row:
            raise ValueError(f"{name} is missing")
    timestamp = row["timestamp"]
    if type(timestamp) not in (int, float) or not 0 <= timestamp < 2**63:
        raise ValueError(f"timestamp is {json.dumps(timestamp)}, not a number of milliseconds")
    input_length = _whole_number("input_length", row["input_length"], minimum=1)
    output_length = _whole_number("output_length", row["output_length"], minimum=0)
    hash_ids = row["hash_ids"]
    if not isinstance(hash_ids, list):
        raise ValueError("hash_ids is not a list")
    num_blocks = ceil_div(input_length, BLOCK_TOKENS)
    if len(hash_ids) != num_blocks:
        raise ValueError(
            f"input_length {input_length} needs {num_blocks} hash_ids,"
            f" one for each {BLOCK_TOKENS} tokens, and has {len(hash_ids)}"
        )
    return Entry(
        timestamp=timestamp,
        input_length=input_length,
        output_length=output_length,
        hash_ids=tuple(_whole_number("a hash id", hash_id) for hash_id in hash_ids),
    )


def _whole_number(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or abs(value) >= 2**64 or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} is {json.dumps(value)}, not a whole number{bound}")
    return value


def replay(entries: list[Entry], time_scale: float, length_scale: float) -> Load:
    """Return a load that sends a trace's requests, with their times and lengths scaled."""

    # Prompts are made one at a time, because those of a whole trace can take gigabytes.
    def arrive(seed: str) -> Iterator[tuple[float, Conversation]]:
        for entry in entries:
            second = (entry.timestamp - entries[0].timestamp) / 1e3 * time_scale
            max_tokens = max(1, round(entry.output_length * length_scale))
            prompt = _prompt(entry, length_scale, seed)
            yield second, Conversation(turns=(prompt,), max_tokens=max_tokens)

    return Load("trace", len(entries), lambda seed: Arrivals(arrive(seed)))


def _prompt(entry: Entry, scale: float, seed: str) -> str:
    """Make up a prompt in which each block's words depend only on the seed and its hash id."""
    words: list[str] = []
    for index, hash_id in enumerate(entry.hash_ids):
        num_tokens = min(BLOCK_TOKENS, entry.input_length - index * BLOCK_TOKENS)
        words += Random(f"{seed} {hash_id}").choices(_WORDS, k=max(1, round(num_tokens * scale)))
    return " ".join(words)
