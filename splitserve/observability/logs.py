"""Log lines, as text or JSON, each with the id of the request that it is about.

No line holds a prompt or a reply. Facts go in `extra={"facts": {...}}`.
"""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str] = ContextVar("request_id", default="")


def set_up(role: str, layout: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    text = _Text(f"%(asctime)s {role} %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json(role) if layout == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("splitserve").setLevel(level.upper())


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = (f"{name}={value}" for name, value in _facts(record).items())
        return " ".join([super().formatMessage(record), *facts])


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role}
        line |= {"message": record.getMessage(), **_facts(record)}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _facts(record: logging.LogRecord) -> dict[str, Any]:
    known = {"request_id": request_id.get()} if request_id.get() else {}
    return known | getattr(record, "facts", {})
