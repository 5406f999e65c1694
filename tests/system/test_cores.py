"""Workers share out a machine's cores, and borrow the idle ones through a table in memory."""

import os

import pytest

from splitserve.system import cores


@pytest.fixture
def neighbours():
    with cores.new_table(3) as table:
        path = f"/proc/self/fd/{table.fileno()}"
        pair = [cores.Cores(owned, path) for owned in cores.partition_cores(3, 2)]
    pair[1].user += 1
    return pair


def test_cores_are_shared_out():
    assert cores.partition_cores(5, 2) == [range(2), range(2, 5)]
    assert cores.partition_cores(2, 3) == [range(1), range(1), range(1, 2)]


def test_idle_cores_are_borrowed_and_taken_back(neighbours):
    first, second = neighbours
    with first.take() as borrowed:
        assert borrowed == [0, 1, 2]
        with second.take() as owned:
            assert owned == [1, 2]
            assert list(first.users) == [first.user, second.user, second.user]
    assert list(first.users) == [0, 0, 0]


def test_a_table_is_in_no_folder_and_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with cores.new_table(3) as table:
        assert os.fstat(table.fileno()).st_nlink == 0
        assert not os.get_inheritable(table.fileno())
        assert table.read() == bytes(3 * 8)
