"""A store in a folder, which several workers may share."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

# Whatever else is in the folder is neither counted nor deleted.
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.page")
_KEPT_AFTER_TRIM = 0.9  # Trimming looks at every file, so it makes room for many.


class FolderStore:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def __str__(self) -> str:
        return str(self._folder)

    def get(self, keys: Sequence[str]) -> list[bytes]:
        records = []
        with contextlib.suppress(FileNotFoundError):
            for key in keys:
                records.append(self._path(key).read_bytes())
        return records

    def touch(self, keys: Sequence[str]) -> list[bool]:
        present = []
        for key in keys:
            try:
                os.utime(self._path(key), ns=(now := time.time_ns(), now))
            except PermissionError:  # It is another user's, and can still be read.
                present.append(True)
            except FileNotFoundError:
                present.append(False)
            else:
                present.append(True)
        return present

    def put(self, key: str, record: bytes) -> None:
        """A reader sees all of a file or none. After a power cut the checksum decides."""
        path, partial = self._path(key), self._folder / ".splitserve-partial"
        if len(record) > self._most_bytes:
            return
        with self._locked() as usage:
            used = int(text) if (text := os.pread(usage, 20, 0).strip()).isdigit() else None
            if used is None or used + len(record) > self._most_bytes:
                used = self._trim(int(self._most_bytes * _KEPT_AFTER_TRIM) - len(record))
            os.pwrite(usage, b"%20d" % (used + len(record)), 0)  # First, so it is never too low.
            try:
                with open(partial, "wb", opener=_private) as file:
                    file.write(record)
                path.parent.mkdir(0o700, exist_ok=True)
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)
                os.pwrite(usage, b"%20d" % used, 0)
                raise

    def drop(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.page"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that counts the pages' bytes. Its lock is the right to write."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # It may be deleted at any time.
        usage = _private(str(self._folder / ".splitserve-usage"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _trim(self, most_bytes: int) -> int:
        """Delete the least recently used. Returns the bytes that are left."""
        files = []
        for path in self._folder.glob("??/*.page"):
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        files.sort(reverse=True)
        used = sum(size for _, size, _ in files)
        while files and used > most_bytes:
            _, size, path = files.pop()
            path.unlink(missing_ok=True)
            used -= size
        return used


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
