"""Fuzzes a folder of stored pages: damage is a miss, of that page alone, and is then repaired.

An input is a list of faults, separated by `|`. Each is a byte for its kind, a byte for the file
that it hits, and the bytes that it writes.
"""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

from splitserve.transfer.tiers.folder import FolderStore
from splitserve.transfer.tiers.storage import Storage
from tests.fuzz.records import FORMAT, NAMESPACE, with_checksum

CONTENTS = {bytes([number]) * 16: bytes([number]) * FORMAT.page_bytes for number in range(1, 8)}
FIRST_PAGES = list(CONTENTS)[:3]
LATER_PAGES = list(CONTENTS)[3:]
MAX_BYTES = 5 * FORMAT.record_bytes


def overwrite(path, data):
    path.write_bytes(data)


def edit(path, data):
    with path.open("r+b") as file:
        file.seek(data[0] if data else 0)
        file.write(data[1:])


def edit_under_checksum(path, data):
    """Change what precedes the content, and put the checksum right."""
    body = path.read_bytes()[:-16]
    preamble = bytearray(body[: -FORMAT.page_bytes])
    offset = data[0] if data else 0
    preamble[offset : offset + len(data) - 1] = data[1:]
    path.write_bytes(with_checksum(bytes(preamble) + body[-FORMAT.page_bytes :]))


def resize(path, data):
    os.truncate(path, int.from_bytes(data[:3]))


def put_other_page(path, data):
    path.write_bytes(FORMAT.encode(NAMESPACE, LATER_PAGES[0], CONTENTS[LATER_PAGES[0]]))


def delete(path, data):
    path.unlink()


def make_pipe(path, data):
    path.unlink()
    os.mkfifo(path)


def make_link_loop(path, data):
    path.unlink()
    path.symlink_to(path.name)


def make_folder(path, data):
    path.unlink()
    path.mkdir()


FILE_FAULTS = overwrite, edit, edit_under_checksum, resize, put_other_page, delete
PAGE_FAULTS = *FILE_FAULTS, make_pipe, make_link_loop, make_folder
WORDS = [b"|", b"9" * 20, b"0".rjust(20), b"-1"]
SEEDS = [bytes([kind, kind % 4]) + b"\x08\x02" for kind in range(len(PAGE_FAULTS))]


class WatchedStore(FolderStore):
    def get(self, keys, record_bytes):
        records = super().get(keys, record_bytes)
        assert all(len(record) < 2 * record_bytes for record in records), "it read a huge file"
        return records


@functools.cache
def open_storage():
    """Return a temporary folder and the tier over it. A tier's threads last, so it is reused."""
    folder = tempfile.TemporaryDirectory()
    store = WatchedStore(Path(folder.name, "pages"), MAX_BYTES)
    tier = Storage(store, FORMAT, CONTENTS.get)
    tier._probing.result()
    return folder, tier


@contextlib.contextmanager
def no_warnings():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def check(data):
    """The tier's blocking methods are called directly, because the others hide every exception."""
    temporary, tier = open_storage()
    folder = Path(temporary.name, "pages")
    shutil.rmtree(folder)
    tier._write(NAMESPACE, FIRST_PAGES)
    paths = [next(folder.glob(f"??/{FORMAT.key(page)}.page")) for page in FIRST_PAGES]
    paths.append(folder / ".splitserve-usage")

    damaged = set()
    for fault in data.split(b"|")[:8]:
        if len(fault) >= 2 and (path := paths[fault[1] % len(paths)]).is_file():
            faults = PAGE_FAULTS if path.suffix == ".page" else FILE_FAULTS
            faults[fault[0] % len(faults)](path, fault[2:])
            damaged.add(path)

    def is_found(page):
        with no_warnings():
            contents = tier._read(NAMESPACE, [page])
        assert contents in ([], [CONTENTS[page]])
        return bool(contents)

    for page, path in zip(FIRST_PAGES, paths, strict=False):
        assert is_found(page) or path in damaged
    for page, path in zip(FIRST_PAGES, paths, strict=False):
        if not path.is_dir():  # That is not ours to delete.
            tier._write(NAMESPACE, [page])
            assert is_found(page)
    for page in LATER_PAGES:
        tier._write(NAMESPACE, [page])
        assert is_found(page)
    if paths[-1] not in damaged:  # A count that is too low lasts until the next eviction.
        files = [path for path in folder.glob("??/*") if path.is_file()]
        assert sum(path.stat().st_size for path in files) <= MAX_BYTES
