"""Reads the URL of a Valkey or Redis server, whose password may hold characters unescaped.

`urlsplit` ends the host at the first `/`, `?` or `#`, even inside a password, and then quotes that
part in its errors. No message here quotes any of the URL.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

from splitserve.errors import StartupError

# The credentials are the shortest start that leaves a well-formed rest.
_CREDENTIALS = r"(?:(?P<credentials>[^/:]*?(?::.*?)?)@)??"
_OPTIONS = r"(?:\?[^@]*|\?\w+=.*)?"
_HOST_AND_PORT = r"(?:\[[\w:.%]+\]|[^][/?#@:]*)(?::[0-9]{0,5})?"
_TCP_URL = re.compile(
    rf"(?P<scheme>rediss?)://{_CREDENTIALS}"
    rf"(?P<rest>(?P<address>{_HOST_AND_PORT})(?:[/#][^?@]*)?{_OPTIONS})",
    re.IGNORECASE,
)
_UNIX_URL = re.compile(
    rf"(?P<scheme>unix)://{_CREDENTIALS}(?P<rest>[\w.]*(?P<address>/[^?]*){_OPTIONS})",
    re.IGNORECASE,
)
# A URL with a mistyped or missing scheme must not become the name of a folder, which is shown.
_LIKE_A_URL = re.compile(r"://|^[^/]*:.*@|^[^/]*\?.*password=|^(redis|valkey)s?:/")


@dataclass(frozen=True)
class ValkeyUrl:
    """A server's URL in the form that the client needs, and the part of it that may be shown."""

    escaped: str = field(repr=False)
    address: str | None  # None if it might be a part of the password

    def __str__(self) -> str:
        return f"Valkey at {self.address}" if self.address else "Valkey"


def is_url(location: str) -> bool:
    """Return whether a storage location is meant as a URL, and not as a folder."""
    return bool(_LIKE_A_URL.search(location))


def parse_url(text: str) -> ValkeyUrl:
    """Read a `redis://`, `rediss://`, `valkey://`, `valkeys://` or `unix://` URL."""
    text = re.sub("^valkey", "redis", text.strip(), flags=re.IGNORECASE)
    match = _TCP_URL.fullmatch(text) or _UNIX_URL.fullmatch(text)
    if not match or not text.isprintable():
        raise StartupError(
            "--hicache-storage must be a URL like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or a"
            " folder. Put ./ before a folder that looks like a URL"
        )
    credentials = ""
    if match["credentials"]:
        credentials = quote(match["credentials"], safe=":%") + "@"
    # An @ further on could be the one that really ends the password.
    is_ambiguous = "@" in match["rest"]
    return ValkeyUrl(
        escaped=f"{match['scheme'].lower()}://{credentials}{match['rest']}",
        address=None if is_ambiguous else match["address"] or "localhost",
    )
