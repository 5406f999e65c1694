"""The input and the output of `splitserve batch`, in OpenAI's batch format."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from splitserve.errors import StartupError

ROUTES = "/v1/chat/completions", "/v1/completions"
_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id":"{_ID_PREFIX}'.encode()


@dataclass(frozen=True)
class Item:
    id: str  # from its content, so that a result is known again wherever its line has moved
    custom_id: str | None
    url: str
    body: dict[str, Any]
    problem: str | None  # why it cannot be sent

    def line(self, response: dict[str, Any] | None, error: dict[str, Any] | None) -> bytes:
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        return orjson.dumps(fields) + b"\n"


def read_items(path: Path) -> list[Item]:
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    taken: set[str] = set()
    return [_item(number, line, taken) for number, line in enumerate(filter(None, lines), 1)]


def _item(number: int, line: bytes, taken: set[str]) -> Item:
    fields: Any = None
    try:
        fields = orjson.loads(line)
        problem = _problem(fields, taken)
    except orjson.JSONDecodeError as error:
        problem = f"it is not valid JSON: {error.msg} at character {error.pos}"
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    custom_id = custom_id if isinstance(custom_id, str) else None
    taken.add(custom_id or "")
    if problem:
        return Item(
            _id(b"%d %b" % (number, line)), custom_id, "", {}, f"request {number}: {problem}"
        )
    return Item(_id(json.dumps(fields).encode()), custom_id, fields["url"], fields["body"], None)


def _problem(fields: Any, taken: set[str]) -> str | None:
    if not isinstance(fields, dict):
        return "it is not a JSON object"
    if not isinstance(fields.get("custom_id"), str) or not fields["custom_id"]:
        return "custom_id must be a string, and not empty"
    if fields["custom_id"] in taken:
        return "an earlier request has this custom_id"
    if fields.get("method", "POST") != "POST":
        return "method must be POST"
    if fields.get("url") not in ROUTES:
        return f"url must be {' or '.join(ROUTES)}"
    if not isinstance(fields.get("body"), dict):
        return "body must be a JSON object"
    if fields["body"].get("stream"):
        return "body.stream cannot be used in a batch"
    try:
        orjson.dumps(fields)
    except orjson.JSONEncodeError:
        return "it is nested too deeply"
    return None


def _id(content: bytes) -> str:
    return _ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]


class Results:
    """Answers are appended as they come. Errors are written only at the end, so that a run that
    resumes tries their requests again, and no request ever has two lines."""

    def __init__(self, path: Path, file: BinaryIO, items: list[Item]) -> None:
        self._path, self._file, self._items = path, file, items
        self.answers: dict[str, bytes] = {}
        self.errors: dict[str, bytes] = {}
        file.seek(0)
        lines = file.read().removeprefix(codecs.BOM_UTF8).splitlines()
        self._recover([line.strip() for line in lines if line.strip()])
        self._replace(self.answers.values())

    def add_answer(self, item: Item, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self.answers[item.id] = line

    def finish(self) -> None:
        lines = self.answers | self.errors
        self._replace(lines[item.id] for item in self._items)

    def close(self) -> None:
        self._file.close()

    def _recover(self, lines: list[bytes]) -> None:
        wanted = {item.id for item in self._items}
        for number, line in enumerate(lines, 1):
            try:
                fields = orjson.loads(line)
                line_id, failed = fields["id"], fields["error"]
                ours = line_id in wanted or (failed and line_id.startswith(_ID_PREFIX))
            except (ValueError, LookupError, TypeError, AttributeError):
                # The last line may have been cut short, or left as zeros by a power cut.
                start = line.rstrip(b"\0")[: len(_LINE_START)]
                ours, failed = number == len(lines) and _LINE_START.startswith(start), True
            if not ours:
                raise StartupError(
                    f"result {number} in {self._path} is not of this input: give another file"
                )
            if not failed:
                self.answers[line_id] = line + b"\n"

    def _replace(self, lines: Iterable[bytes]) -> None:
        """An interruption leaves the old file or the new one, and either is whole."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        file = _locked(partial)
        file.truncate(0)
        shutil.copymode(self._path, partial)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
        partial.replace(self._path)
        self._file.close()
        self._file = file


@contextmanager
def open_results(path: Path, source: Path, items: list[Item]) -> Iterator[Results]:
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise StartupError(f"the output {path} must be a plain file, and not the input")
    try:
        with _locked(path) as file:
            results = Results(path.resolve(), file, items)
            try:
                yield results
            finally:
                results.close()
    except BlockingIOError:
        raise StartupError(f"another batch is writing {path}") from None
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file
