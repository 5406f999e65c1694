"""A pseudo-terminal, since a download bar and the chat's prompt are drawn on nothing else."""

import contextlib
import os
import pty
import termios
import threading


class Terminal:
    """Collects what is written to `path`. The text is complete once the `with` block has ended."""

    def __init__(self, columns=120):
        self._reader_fd, self._writer_fd = pty.openpty()
        termios.tcsetwinsize(self._writer_fd, (24, columns))
        self.path = os.ttyname(self._writer_fd)
        self._output = b""
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    @property
    def text(self):
        return self._output.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._reader_fd, keys.encode())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._writer_fd)
        self._thread.join()
        os.close(self._reader_fd)
        print(self.text)  # pytest shows this when a test has failed.

    def _read(self):
        with contextlib.suppress(OSError):  # Reading fails once every writer has closed its end.
            while data := os.read(self._reader_fd, 4096):
                self._output += data
