"""Formats log lines as text or JSON, each with the id of the request that it is about.

No line may hold a prompt or a reply. To add named values to a line, which are called facts here,
log it with `extra={"facts": {...}}`.
"""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str] = ContextVar("request_id", default="")
"""The id of the request that the current task works on, or empty."""


def set_up(role: str, layout: str, level: str) -> None:
    """Send this process's logs and warnings to standard error.

    `layout` is --log-format, "text" or "json". `level` applies to our loggers, not to libraries.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter(role) if layout == "json" else _TextFormatter(role))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("splitserve").setLevel(level.upper())


class _TextFormatter(logging.Formatter):
    """Writes the time, the role, the level and the message, then any named values as name=value."""

    def __init__(self, role: str) -> None:
        super().__init__(fmt=f"%(asctime)s {role} %(levelname)s %(message)s", datefmt="%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = [f"{name}={value}" for name, value in _facts_of(record).items()]
        return " ".join([super().formatMessage(record), *facts])


class _JsonFormatter(logging.Formatter):
    """Writes one JSON object for each line, with the line's named values as further keys."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
            **_facts_of(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _facts_of(record: logging.LogRecord) -> dict[str, Any]:
    """Return a line's named values: the current request's id, if any, and its `facts` extra."""
    facts: dict[str, Any] = {}
    if current_id := request_id.get():
        facts["request_id"] = current_id
    return facts | getattr(record, "facts", {})
