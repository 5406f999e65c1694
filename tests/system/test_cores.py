import pytest

from splitserve.system import cores


@pytest.fixture
def neighbours():
    with cores.new_table(3) as table:
        pair = [
            cores.Cores(own, f"/proc/self/fd/{table.fileno()}") for own in cores.share_out(3, 2)
        ]
    pair[1].user += 1
    return pair


def test_cores_are_shared_out():
    assert cores.share_out(5, 2) == [range(2), range(2, 5)]
    assert cores.share_out(2, 3) == [range(1), range(1), range(1, 2)]


def test_idle_cores_are_borrowed_and_taken_back(neighbours):
    first, second = neighbours
    with first.take() as borrowed:
        assert borrowed == [0, 1, 2]
        with second.take() as own:
            assert own == [1, 2]
            assert list(first.users) == [first.user, second.user, second.user]
    assert list(first.users) == [0, 0, 0]
