"""`splitserve top`: the fleet, as one gateway sees it."""

import argparse
import sys
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table

from splitserve.cli import settings
from splitserve.client import http as http_client
from splitserve.errors import AuthenticationError, SplitserveError, StartupError
from splitserve.rpc import network

_LABELS = "worker", "role", "state"
_FIGURES = "run", "wait", "pool", "hit", "prompt/s", "out/s", "MB/s", "preempt"


def top(args: argparse.Namespace) -> None:
    """Without a terminal, it prints one table and ends."""
    before, began = _fetch(args), time.monotonic()
    console = Console(width=None if sys.stdout.isatty() else 120)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            time.sleep(args.interval)
            try:
                now = _fetch(args)
            except (StartupError, SplitserveError) as error:
                if not sys.stdout.isatty():
                    raise
                live.update(str(error), refresh=True)
                continue
            live.update(_table(before, now, time.monotonic() - began), refresh=True)
            if not sys.stdout.isatty():
                break
            before, began = now, time.monotonic()
    print()


def _fetch(args: argparse.Namespace) -> Any:
    url = f"{'https' if args.tls else 'http'}://{network.address(args.host, args.port)}/server_info"
    key = settings.secret(args, "admin_api_key") or settings.secret(args, "api_key")
    try:
        return http_client.fetch(url, key, args.tls, seconds=5)
    except AuthenticationError as error:
        raise StartupError(f"{url} answers 401: give --admin-api-key, or --api-key") from error


def _table(before: Any, now: Any, seconds: float) -> Table:
    title = "{model}: {requests_in_flight} in flight, {queued_tokens} tokens queued".format(**now)
    table = Table(title=title, box=None, title_justify="left", pad_edge=False)
    for name in (*_LABELS, *_FIGURES):
        table.add_column(name, justify="left" if name in _LABELS else "right", no_wrap=True)
    earlier = {(worker["address"], worker["pid"]): worker for worker in before["workers"]}
    for worker in now["workers"]:
        row = _row(earlier.get((worker["address"], worker["pid"]), worker), worker, seconds)
        table.add_row(*row, style="yellow" if worker["draining"] else "")
    for worker in now["unavailable_workers"]:
        table.add_row(worker["address"], worker["role"], "down", style="red")
    return table


def _row(before: Any, now: Any, seconds: float) -> list[str]:
    def rate(group: str, *names: str) -> float:
        return float(sum(now[group][name] - before[group][name] for name in names) / seconds)

    sources = ("cache_tokens", "peer_tokens", "host_tokens", "storage_tokens", "computed_tokens")
    totals = now["totals"]
    pages = now["pages"]
    return [
        now["address"],
        now["role"],
        "draining" if now["draining"] else "up",
        str(now["load"]["running"]),
        str(now["load"]["waiting"]),
        f"{(pages['held'] + pages['quarantined']) / pages['total']:.0%}",
        f"{totals['cache_tokens'] / max(1, sum(totals[name] for name in sources)):.0%}",
        f"{rate('totals', *sources):.0f}",
        f"{rate('totals', 'generated_tokens'):.0f}",
        f"{rate('transfers', 'bytes') / 1e6:.1f}",
        str(totals["preemptions"]),
    ]
