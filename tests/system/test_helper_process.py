"""A call that hangs, crashes or grows costs a helper its child, and the next call works."""

import os
import re
from contextlib import closing

import psutil
import pytest

from splitserve.system.helper_process import HelperDiedError, HelperProcess


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ((re.match, "(a+)+b", "a" * 99), HelperDiedError),
        ((os.abort,), HelperDiedError),
        ((bytearray, 200 << 20), MemoryError),
        ((int, "x"), ValueError),
    ],
)
def test_a_call_fails_alone(call, error):
    with closing(HelperProcess(cpu_seconds=0.2, memory_bytes=50 << 20)) as helper:
        with pytest.raises(error):
            helper.submit(*call).result()
        child = psutil.Process(helper.submit(os.getpid).result())
        assert child.ppid() == os.getpid()
    assert not child.is_running()
