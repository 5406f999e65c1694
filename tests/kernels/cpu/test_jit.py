import time

from splitserve.kernels.cpu import jit


def test_a_compile_waits_for_another_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_LONGEST_WAIT_SECONDS", 0.2)
    with jit._turn(tmp_path / "lock"):
        began = time.monotonic()
        with jit._turn(tmp_path / "lock"):
            assert time.monotonic() - began >= 0.2
    with (tmp_path / "lock").open() as file:
        assert jit._try_to_lock(file)


def test_a_compile_goes_ahead_where_no_lock_can_be_made(tmp_path):
    with jit._turn(tmp_path / "missing" / "lock"):
        assert not any(tmp_path.iterdir())
