"""Applies an adapter's `rank_pattern` or `alpha_pattern` to the names of its modules.

Their keys are regexes, which could hold the GIL forever, so they are matched in a helper process.
"""

import re
from contextlib import closing
from typing import Any

from splitserve.errors import StartupError, first_line
from splitserve.system.helper_process import HelperDiedError, HelperProcess

_CPU_SECONDS = 10.0
_MEMORY_BYTES = 256 << 20


def values_by_module(config: dict[str, Any], option: str, modules: list[str]) -> dict[str, Any]:
    """Return the value that an option of patterns gives each module, for those that it names."""
    if not config.get(option):
        return {}
    with closing(HelperProcess(cpu_seconds=_CPU_SECONDS, memory_bytes=_MEMORY_BYTES)) as helper:
        try:
            return helper.submit(_match, config[option], modules).result()
        except HelperDiedError:
            raise StartupError(f"its {option} takes too long to match") from None
        except Exception as error:
            raise StartupError(f"cannot use its {option}: {first_line(error)}") from error


def _match(patterns: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """Give each module the value of the first pattern that matches the end of its name."""
    values: dict[str, Any] = {}
    for pattern, value in patterns.items():
        if not modules:
            break
        search = re.compile(rf"(^|\.)({pattern})$").search
        values |= dict.fromkeys(filter(search, modules), value)
        modules = [module for module in modules if module not in values]
    return values
