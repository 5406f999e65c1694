"""What two processes must have in common before they work together."""

from collections.abc import Mapping
from pathlib import Path

from splitserve.pretrained import checkpoint

_PROTOCOL = "1"


def of_model(folder: Path, config_digest: str) -> dict[str, str]:
    """The fields that a gateway shares with its workers. Workers add their weights and numerics."""
    tokenizer = checkpoint.digest(checkpoint.vocabulary_files(folder))
    return {"protocol": _PROTOCOL, "config": config_digest, "tokenizer": tokenizer}


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Name the first of our fields in which the other side differs."""
    for field, value in sorted(ours.items()):
        if theirs.get(field) != value:
            return f"{field} differs ({value} and {theirs.get(field)})"
    return None
