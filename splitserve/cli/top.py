"""`splitserve top`: a live table of the workers, from one gateway's /server_info."""

import argparse
import sys
import time

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from splitserve.cli.server_info import Json, fetch_server_info
from splitserve.errors import SplitserveError, StartupError

_TEXT_COLUMNS = "worker", "role", "state"
_NUMBER_COLUMNS = "run", "wait", "busy", "lag", "pool", "hit", "in/s", "out/s"
_WIDE_COLUMNS = "MB/s", "preempt"
_MIN_WIDE_WIDTH = 100
# Each prompt token is counted in one of these totals, by where its KV cache came from.
_PROMPT_TOTALS = "cache_tokens", "peer_tokens", "host_tokens", "storage_tokens", "computed_tokens"
_WIDTH_WITHOUT_TERMINAL = 120


def top(args: argparse.Namespace) -> None:
    """Redraw the table until Ctrl-C. Without a terminal, print it once and end."""
    is_terminal = sys.stdout.isatty()
    previous = fetch_server_info(args)
    previous_time = time.monotonic()
    console = Console(width=None if is_terminal else _WIDTH_WITHOUT_TERMINAL)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            time.sleep(args.interval)
            try:
                current = fetch_server_info(args)
            except (StartupError, SplitserveError) as error:
                if not is_terminal:
                    raise
                live.update(Text(str(error)), refresh=True)
                continue
            table = _table(previous, current, time.monotonic() - previous_time, console.width)
            live.update(Group(*_heading(current), table), refresh=True)
            if not is_terminal:
                break
            previous = current
            previous_time = time.monotonic()
    print()


def _heading(info: Json) -> list[Text]:
    """Return the lines above the table. An older gateway gives no latency or advice."""
    recent = info.get("recent", {})

    def percentiles(name: str) -> str:
        median = recent.get(f"{name}_p50_ms")
        return "-" if median is None else f"p50 {median:.0f}, p99 {recent[f'{name}_p99_ms']:.0f} ms"

    load = f"{info['requests_in_flight']} in flight, {info['queued_tokens']} tokens queued"
    lines = (
        f"{info['model']}: {load}",
        f"first token: {percentiles('first_token')}   gap: {percentiles('gap')}",
        info.get("advice", ""),
    )
    return [Text(line) for line in lines]


def _table(previous: Json, current: Json, seconds: float, width: int) -> Table:
    """Return the table for two replies of /server_info that came `seconds` apart."""
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in _TEXT_COLUMNS:
        # A long address takes several lines, so that no number is cut.
        table.add_column(name, justify="left", no_wrap=name != "worker", overflow="fold")
    for name in _NUMBER_COLUMNS + (_WIDE_COLUMNS if width >= _MIN_WIDE_WIDTH else ()):
        table.add_column(name, justify="right", no_wrap=True)
    # A restarted worker has a new pid and counts from zero, so it is not compared with the old one.
    previous_workers = {
        (worker["address"], worker["pid"]): worker for worker in previous["workers"]
    }
    for worker in current["workers"]:
        previous_worker = previous_workers.get((worker["address"], worker["pid"]), worker)
        cells = _cells(previous_worker, worker, seconds)[: len(table.columns)]
        table.add_row(*map(Text, cells), style="yellow" if worker["draining"] else "")
    for worker in current["unavailable_workers"]:
        table.add_row(Text(worker["address"]), worker["role"], "down", style="red")
    return table


def _cells(previous: Json, current: Json, seconds: float) -> list[str]:
    """Return one worker's cells, in the order of the columns."""

    def per_second(group: str, *counters: str) -> float:
        increase = sum(current[group][name] - previous[group][name] for name in counters)
        return float(increase / seconds)

    totals = current["totals"]
    pages = current["pages"]
    pool_usage = (pages["held"] + pages["quarantined"]) / pages["total"]
    num_prompt_tokens = sum(totals[name] for name in _PROMPT_TOTALS)
    hit_rate = totals["cache_tokens"] / max(1, num_prompt_tokens)
    return [
        current["address"],
        current["role"],
        "draining" if current["draining"] else "up",
        str(current["load"]["running"]),
        str(current["load"]["waiting"]),
        f"{current.get('timing', {}).get('busy_share', 0):.0%}",
        f"{current['load'].get('backlog_seconds', 0):.1f}",
        f"{pool_usage:.0%}",
        f"{hit_rate:.0%}",
        f"{per_second('totals', *_PROMPT_TOTALS):.0f}",
        f"{per_second('totals', 'generated_tokens'):.0f}",
        f"{per_second('transfers', 'bytes') / 1e6:.1f}",
        str(totals["preemptions"]),
    ]
