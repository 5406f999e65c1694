"""`splitserve doctor`: what an operator should know of a machine before the first start.

`machine` looks at the hardware and the system's limits, and `trials` tries the attention back end
and a transfer. Each check gives a `Finding`.
"""

import argparse
import logging
import textwrap
from collections.abc import Callable
from functools import partial

from splitserve.cli import settings
from splitserve.cli.doctor import machine, trials
from splitserve.cli.doctor.finding import Finding
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError, first_line

logger = logging.getLogger(__name__)
_LABEL_WIDTH = 15
_LINE_WIDTH = 100


def doctor(args: argparse.Namespace) -> None:
    """Run every check for a worker with these flags, and exit with 1 if any found a problem."""
    try:
        checks = _checks(settings.worker_config(args))
    except StartupError as error:  # The driver may be the cause, so it is still checked.
        refusal = Finding(str(error), fix="Mend what is reported below, or change the flags.")
        checks = {
            "Flags": lambda: refusal,
            "Driver": machine.driver,
            "Locked memory": machine.locked_memory,
        }
    findings = [_report(label, check) for label, check in checks.items()]
    if any(finding.fix for finding in findings):
        raise SystemExit(1)


def _checks(config: WorkerConfig) -> dict[str, Callable[[], Finding]]:
    checks: dict[str, Callable[[], Finding]] = {
        "Devices": partial(machine.devices, config),
        "Driver": machine.driver,
        "Toolkit": partial(machine.toolkit, config),
        "Attention": partial(trials.attention, config),
        "Transfer": partial(trials.transfer, config),
        "/dev/shm": partial(machine.shared_memory, config),
        "Locked memory": machine.locked_memory,
    }
    if config.device != "cuda":
        checks["Instructions"] = machine.vector_instructions
    return checks


def _report(label: str, check: Callable[[], Finding]) -> Finding:
    """Run a check and print what it found. An error in it hides no other check."""
    try:
        finding = check()
    except Exception as error:
        logger.debug("a check failed", exc_info=True)
        finding = Finding(f"not known: {first_line(error)}", fix="See --log-level debug.")
    status = "FIX" if finding.fix else "ok"
    _print_wrapped(f"{status:<4} {label:<{_LABEL_WIDTH}}", finding.text)
    if finding.fix:
        _print_wrapped(" " * (5 + _LABEL_WIDTH), finding.fix)
    return finding


def _print_wrapped(margin: str, text: str) -> None:
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH,
        initial_indent=margin,
        subsequent_indent=" " * len(margin),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapper.fill(text), flush=True)
