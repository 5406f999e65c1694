"""The supervisor kills a child that stays frozen, and says why it died."""

import signal

import pytest

from splitserve.cli.supervisor import ChildProcess, ChildSpec
from splitserve.config import WorkerConfig
from tests.support.servers import wait_until

POLLS_IN_20_SECONDS = 200


@pytest.fixture
def process(tiny):
    process = ChildProcess(ChildSpec(role="decode", config=WorkerConfig(model=str(tiny))))
    yield process
    process.popen.kill()
    process.popen.wait()


def poll(process, times, frozen):
    process.popen.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)
    wait_until(lambda: process.is_frozen() == frozen or process.popen.poll())
    for _ in range(times):
        process.kill_if_long_frozen()


def test_a_long_freeze_ends_a_process_and_is_named_as_the_cause(process):
    poll(process, POLLS_IN_20_SECONDS + 1, frozen=True)
    assert process.popen.wait(20) == -signal.SIGKILL
    assert process.cause_of_death().endswith("was killed after being frozen for 20 s")


def test_short_freezes_do_not_add_up(process):
    for _ in range(2):
        poll(process, POLLS_IN_20_SECONDS, frozen=True)
        poll(process, 1, frozen=False)
    process.popen.kill()
    process.popen.wait()
    assert process.cause_of_death().endswith("perhaps for lack of memory")
