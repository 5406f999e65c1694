"""One rank's tiers, over a real folder and a real Valkey."""

import asyncio
import errno
import os
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.transfer.tiers import storage
from splitserve.transfer.tiers.folder import FolderStore
from splitserve.transfer.tiers.host_cache import HostCache
from splitserve.transfer.tiers.record import DamagedError, Records
from tests.support.servers import at_once, until
from tests.support.valkey import valkey

SPACE, NAMES = b"s" * 16, [bytes([n]) * 16 for n in range(1, 5)]
RECORDS = Records({"weights": "w"}, 64)
RECORD = RECORDS.encode(SPACE, NAMES[0], bytes(range(64)))


@given(st.integers(0, len(RECORD) - 1), st.integers(0, 7))
def test_any_cut_or_flipped_bit_is_noticed(at, bit):
    flipped = RECORD[:at] + bytes([RECORD[at] ^ 1 << bit]) + RECORD[at + 1 :]
    for damaged in (RECORD[:at], flipped):
        with pytest.raises(DamagedError):
            RECORDS.decode(SPACE, NAMES[0], damaged)


def test_a_whole_record_in_the_wrong_place_is_noticed():
    assert RECORDS.decode(SPACE, NAMES[0], RECORD) == bytes(range(64))
    other = Records({"weights": "x"}, 64)
    assert other.key(NAMES[0]) != RECORDS.key(NAMES[0])
    for records, *place in (other, SPACE, NAMES[0]), (RECORDS, *NAMES[:2]), (RECORDS, SPACE, SPACE):
        with pytest.raises(DamagedError):
            records.decode(*place, RECORD)


@pytest.fixture(params=["folder", "valkey"])
def place(request, tmp_path):
    if request.param == "folder":
        yield str(tmp_path)
    else:
        with valkey(tmp_path) as server:
            yield server.url


def test_those_who_share_a_store_keep_it_within_its_size(place, tmp_path):
    (tmp_path / "ab").mkdir()
    (foreign := tmp_path / "ab" / "notes.page").write_bytes(bytes(5000))
    stores = [storage.open_store(place, 2000) for _ in range(4)]
    keys = [RECORDS.key(n.to_bytes(16, "little")) for n in range(200)]
    at_once(lambda n: [stores[n].put(key, bytes(100)) for key in keys[n:100:4]], range(4))
    for key in keys[100:]:
        stores[0].put(key, key[:4].encode() * 25)
        stores[1].touch(keys[100:101])
    present = [key for key in keys if stores[2].get([key])]
    assert 15 <= len(present) <= 20 and present == [keys[100], *keys[1 - len(present) :]]
    assert stores[3].get([keys[-1], keys[0], keys[-2]]) == [keys[-1][:4].encode() * 25]
    assert foreign.exists()


class Faulty(FolderStore):
    def __init__(self, folder):
        super().__init__(folder, 10**6)
        self.before_get = lambda: None

    def get(self, keys):
        self.before_get()
        return super().get(keys)


async def shelved(store):
    """Four pages have been kept, and host memory has room for the first three."""
    pool = torch.arange(8 * 16, dtype=torch.float32).view(8, 16)
    host_cache = HostCache(pool, 3, store, RECORDS)
    await host_cache.storage.ready()
    for page in reversed(range(4)):
        await host_cache.stage(NAMES[page : page + 1], [page])
        host_cache.keep(SPACE, NAMES[page : page + 1])
        await until(lambda: not host_cache.storage.busy)

    async def load(tier, recompute_seconds=60):
        count = await host_cache.load(tier, SPACE, NAMES, range(4, 8), recompute_seconds)
        assert torch.equal(pool[4 : 4 + count], pool[:count])
        pool[4:] = 0
        return count

    return load


def test_a_tier_is_used_only_while_it_beats_computing(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_PROBE_SECONDS", 0.2)

    async def scenario():
        load = await shelved(store := Faulty(tmp_path))
        assert [await load(tier) for tier in ("host", "storage")] == [3, 4]
        assert [await load(tier, recompute_seconds=1e-9) for tier in ("host", "storage")] == [0, 0]
        store.before_get = lambda: time.sleep(0.6)
        assert [await load("storage", recompute_seconds=0.01) for _ in range(2)] == [4, 0]
        store.before_get = lambda: None
        async with asyncio.timeout(20):
            while not await load("storage", recompute_seconds=0.01):
                await asyncio.sleep(0.05)

    asyncio.run(scenario())


def test_a_store_that_hangs_is_waited_for_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(storage, "_LEAST_PATIENCE_SECONDS", 0.1)

    async def scenario():
        load, thaw, calls = await shelved(store := Faulty(tmp_path)), threading.Event(), []
        store.before_get = lambda: (calls.append(1), thaw.wait(30))
        assert [await load("storage", recompute_seconds=0.02) for _ in range(3)] == [0] * 3
        assert len(calls) == 1 and "took more than" in caplog.text
        thaw.set()

    asyncio.run(scenario())


def test_a_full_disk_is_a_warning_and_leaves_no_file(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async def scenario():
        load = await shelved(Faulty(tmp_path))
        assert [await load(tier) for tier in ("host", "storage")] == [3, 0]

    monkeypatch.setattr("pathlib.Path.replace", full)
    asyncio.run(scenario())
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [".splitserve-usage"]
