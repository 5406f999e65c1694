"""Parses the `[NAME=]URL` arguments that name the servers to measure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from splitserve.errors import StartupError


@dataclass(frozen=True)
class Target:
    """A server to measure."""

    name: str
    url: str  # what comes before /chat/completions
    model: str | None = None
    key: str | None = field(default=None, repr=False)


def parse_targets(texts: Sequence[str], model: str | None, key: str | None) -> list[Target]:
    """Return a target for each argument. Their names must differ."""
    targets = []
    for text in texts:
        name, url = _name_and_url(text)
        targets.append(Target(name=name, url=url, model=model, key=key))
    names = [target.name for target in targets]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"two servers are named {name}: tell them apart with NAME=URL")
    return targets


def _name_and_url(text: str) -> tuple[str, str]:
    """Return a server's name, which defaults to its address, and its base URL up to /v1."""
    name, equals, url = text.partition("=")
    if not equals or "://" in name:
        name = ""
        url = text
    if any(mark in url for mark in "@?#"):
        # The error does not quote the URL, which may hold a secret.
        raise StartupError("a server's URL cannot have a user or a query: a key goes in --api-key")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        # Without a scheme or a port, a word is more likely a workload than a host.
        valid = (parts.port or "://" in url) and parts.scheme in ("http", "https")
    except ValueError:
        valid = False
    if not valid or not parts.hostname:
        raise StartupError(f"{text!r} is not a server: give [NAME=]http://HOST:PORT")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return name or parts.netloc + path, f"{parts.scheme}://{parts.netloc}{path}/v1"
