"""Writes the JSON report and the plot of a benchmark."""

import contextlib
import importlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from splitserve.bench.load import Json
from splitserve.errors import StartupError, first_line


@dataclass(frozen=True)
class Outputs:
    """The files that a run was asked to write."""

    json: Path | None
    plot: Path | None

    def check(self, trace: Path | None) -> None:
        """Refuse files that cannot be written or that clash, before a run is wasted on them."""
        flag_of_file = {os.path.realpath(trace): "--trace"} if trace else {}
        for flag, path in (("--json", self.json), ("--plot", self.plot)):
            if not path:
                continue
            first_flag = flag_of_file.setdefault(os.path.realpath(path), flag)
            if first_flag != flag:
                raise StartupError(f"{flag} and {first_flag} are the same file: {path}")
            _check_writable(flag, path)
        if self.plot:
            _check_plot(self.plot)

    def checkpoint(self, report: Json) -> None:
        """Write the report so far, in case the run is killed.

        If `--json` is a pipe, nothing is written, so that it gets only the final report. Errors are
        ignored here, and `save` reports them.
        """
        with contextlib.suppress(OSError):
            if self.json and (self.json.is_file() or not self.json.exists()):
                self.json.write_text(_text(report))

    def save(self, report: Json) -> None:
        """Write the final report and the plot. A report that cannot be written is printed."""
        problems = []
        try:
            if self.json:
                self.json.write_text(_text(report))
        except OSError as error:
            print(_text(report), end="")
            problems.append(f"--json {self.json}: {error.strerror}, so it is on standard output")
        try:
            if self.plot:
                from splitserve.bench.plot import draw

                draw(report["workloads"], self.plot)
        except OSError as error:
            problems.append(f"--plot {self.plot}: {error.strerror}")
        if problems:
            raise StartupError("; ".join(problems))


def _text(report: Json) -> str:
    return json.dumps(report, indent=1) + "\n"


def _check_writable(flag: str, path: Path) -> None:
    """Check that a file can be written, without changing it or leaving an empty one behind."""
    try:
        if path.is_fifo():  # Closing it would end its reader.
            return
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be written: {error.strerror}") from error


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise StartupError(
            f"--plot needs matplotlib, from the extra splitserve[plot]: {first_line(error)}"
        ) from error
