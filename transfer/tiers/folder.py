"""A page store in a folder, which several workers may share."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

# Whatever else is in the folder is neither counted nor deleted.
_PAGE_FILE_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.page")
_FULLNESS_AFTER_EVICTION = 0.9  # Eviction looks at every file, so it frees space for many pages.
_USAGE_DIGITS = 20  # The count has a fixed width, so that each write replaces all of it.


class _PageFile(NamedTuple):
    """A stored page. These sort by the time of their last use."""

    last_used_ns: int
    num_bytes: int
    path: Path


class FolderStore:
    """A `Store` with one file for each page. A file's modification time is its last use."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def __str__(self) -> str:
        return str(self._folder)

    def get(self, keys: Sequence[str], record_bytes: int) -> list[bytes]:
        records = []
        with contextlib.suppress(FileNotFoundError):  # Another worker may evict it at any time.
            for path in takewhile(Path.is_file, map(self._path, keys)):
                with path.open("rb") as file:
                    records.append(file.read(record_bytes + 1))
        return records

    def touch(self, keys: Sequence[str]) -> list[bool]:
        present = []
        for path in map(self._path, keys):
            is_present = path.is_file()
            if is_present:
                now = time.time_ns()
                # The file may have just been evicted, or be another user's and still readable.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.utime(path, ns=(now, now))
            present.append(is_present)
        return present

    def put(self, key: str, record: bytes) -> None:
        """Write a page's file, after evicting others if the folder is full.

        A reader sees all of the file or none of it. A file that a power cut has damaged is caught
        by the record's checksum.
        """
        if len(record) > self._max_bytes:
            return
        path = self._path(key)
        partial_path = self._folder / ".splitserve-partial"
        with self._locked_usage_file() as usage_file:
            used_bytes = _read_usage(usage_file)
            if used_bytes is None or used_bytes + len(record) > self._max_bytes:
                target_bytes = int(self._max_bytes * _FULLNESS_AFTER_EVICTION) - len(record)
                used_bytes = self._evict_down_to(target_bytes)
            # The count is raised first, so that a crash never leaves it too low.
            _write_usage(usage_file, used_bytes + len(record))
            try:
                with open(partial_path, "wb", opener=_open_private) as file:
                    file.write(record)
                path.parent.mkdir(0o700, exist_ok=True)
                partial_path.replace(path)
            except OSError:
                partial_path.unlink(missing_ok=True)
                _write_usage(usage_file, used_bytes)
                raise

    def drop(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def used_bytes(self) -> int:
        with self._locked_usage_file() as usage_file:
            return _read_usage(usage_file) or 0

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.page"

    @contextlib.contextmanager
    def _locked_usage_file(self) -> Iterator[int]:
        """Lock and yield the file that counts the pages' bytes. Only its holder may add pages."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # It may be deleted at any time.
        usage_file = _open_private(str(self._folder / ".splitserve-usage"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage_file, fcntl.LOCK_EX)
            yield usage_file
        finally:
            os.close(usage_file)

    def _evict_down_to(self, target_bytes: int) -> int:
        """Delete the least recently used pages down to `target_bytes`. Return the bytes left."""
        files = sorted(self._page_files(), reverse=True)
        used_bytes = sum(file.num_bytes for file in files)
        while files and used_bytes > target_bytes:
            oldest = files.pop()
            oldest.path.unlink(missing_ok=True)
            used_bytes -= oldest.num_bytes
        return used_bytes

    def _page_files(self) -> list[_PageFile]:
        files = []
        for path in self._folder.glob("??/*.page"):
            if _PAGE_FILE_NAME.fullmatch(path.name) and path.is_file():
                with contextlib.suppress(FileNotFoundError):
                    stat = path.stat()
                    files.append(_PageFile(stat.st_mtime_ns, stat.st_size, path))
        return files


def _read_usage(usage_file: int) -> int | None:
    """Return the count of stored bytes, or None if the file is new or damaged."""
    text = os.pread(usage_file, _USAGE_DIGITS, 0).strip()
    return int(text) if text.isdigit() else None


def _write_usage(usage_file: int, num_bytes: int) -> None:
    os.pwrite(usage_file, str(num_bytes).rjust(_USAGE_DIGITS).encode(), 0)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
