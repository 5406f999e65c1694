"""The supervisor kills a child that stays frozen, says why it died, and drains on SIGTERM."""

import signal
from contextlib import ExitStack

import psutil
import pytest

from splitserve.cli.supervisor import ChildProcess, ChildSpec
from splitserve.config import WorkerConfig
from tests.release.processes import http_client, reserve_port, wait_until_ready
from tests.support.servers import Process, wait_until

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


def test_sigterm_drains_a_server_that_became_ready_since_the_last_poll(tiny):
    with ExitStack() as stack:
        port = reserve_port(stack)
        flags = "--prefill", 0, "--port", port, "--grpc-port", reserve_port(stack)
        server = stack.enter_context(Process("serve", "--model", tiny, *flags))
        supervisor = psutil.Process(server.popen.pid)
        wait_until(lambda: any("decode" in child.cmdline() for child in supervisor.children()))
        supervisor.suspend()
        wait_until_ready(server, stack.enter_context(http_client(port)))
        supervisor.terminate()
        supervisor.resume()
        assert server.popen.wait() == 0
        assert "decode INFO draining" in server.log
