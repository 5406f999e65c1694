"""`splitserve serve` as a private child of this process."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from splitserve.errors import StartupError
from splitserve.system.child_process import child_environment

# Its one caller has all its work ready at once, and would rather wait than be turned away.
_FLAGS = (
    "--prefill=0",
    "--log-level=warning",
    "--max-queued-requests=1000000",
    "--max-queued-tokens=1000000000",
)
_OURS = "--host", "--port", "--grpc-port", "--api-key", "--admin-api-key", "--ssl-"
_READY = re.compile(r"splitserve is ready: HTTP on (\S+), gRPC on ([\d.]+:\d+)")
_STOP_SECONDS = 10


class LocalServer:
    """It listens on free loopback ports, behind a key that only this process has."""

    def __init__(self, flags: Sequence[str]) -> None:
        for flag in flags:
            if flag.startswith(_OURS):
                raise StartupError(f"{flag.partition('=')[0]} is only for splitserve serve")
        self.api_key = secrets.token_urlsafe()
        self._process: Future[subprocess.Popen[str]] = Future()
        ready: Future[tuple[str, str]] = Future()
        # The kernel kills the child when the thread that started it ends, so that is this one.
        threading.Thread(target=self._run, args=(flags, ready), daemon=True).start()
        try:
            self.url, self.grpc_address = ready.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._process.exception():
            return
        process = self._process.result()
        process.send_signal(signal.SIGINT)
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _run(self, flags: Sequence[str], ready: Future[tuple[str, str]]) -> None:
        failures, theirs = os.pipe()
        with open(failures, "rb") as reported:
            try:
                self._process.set_result(process := self._start(flags, theirs))
            except Exception as error:
                self._process.set_exception(error)
                ready.set_exception(error)
                return
            finally:
                os.close(theirs)
            with process:
                for line in process.stdout or ():
                    if found := _READY.match(line):
                        ready.set_result((found[1], found[2]))
            if not ready.done():
                cause = reported.read().decode(errors="replace")
                ended = f"the server exited with code {process.returncode}"
                ready.set_exception(StartupError(cause or ended))

    def _start(self, flags: Sequence[str], failure_fd: int) -> subprocess.Popen[str]:
        keys = dict.fromkeys(("SPLITSERVE_API_KEY", "SPLITSERVE_ADMIN_API_KEY"), self.api_key)
        keys["SPLITSERVE_CLUSTER_TOKEN"] = secrets.token_urlsafe()
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "splitserve", "serve", "--port=0", *_FLAGS, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            env=child_environment(failure_fd) | keys,
            pass_fds=[failure_fd],
            start_new_session=True,  # Interrupting a notebook's cell must not end it.
        )
