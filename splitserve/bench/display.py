"""Prints a benchmark's figures as tables."""

import sys

from rich.console import Console
from rich.table import Table

from splitserve.bench.load import Json

LABELS = {
    "wall_s": "time, s",
    "requests_per_s": "requests/s",
    "goodput_per_s": "goodput, requests/s",
    "prompt_tokens_per_s": "prompt tokens/s",
    "output_tokens_per_s": "output tokens/s",
} | {
    f"{name}_p{percentile}_ms": f"{name.replace('_', ' ')} p{percentile}, ms"
    for name in ("first_token", "per_token", "gap", "request")
    for percentile in (50, 99)
}


def show(workload: str, rows: dict[str, Json]) -> None:
    """Print one workload's table, with a column for each server in `rows`, and its failures."""
    table = Table(box=None, pad_edge=False)
    table.add_column(workload, overflow="fold")
    for name in rows:
        table.add_column(name, justify="right", overflow="fold")
    for key, label in LABELS.items():
        table.add_row(label, *(_cell(row, key) for row in rows.values()))
    counts = (f"{row['failed']} of {row['failed'] + row['succeeded']}" for row in rows.values())
    table.add_row("failed", *counts)
    print()
    width = None if sys.stdout.isatty() else 1000  # In a file, no line is folded.
    Console(width=width, markup=False, emoji=False).print(table)
    for name, row in rows.items():
        for failure in row["failures"]:
            print(f"{name}: {failure['count']} failed: {failure['cause']}: {failure['example']}")
    if any(row["ratios"] is None for row in list(rows.values())[1:]):
        print("No ratio is given to or from a server with failed requests.")
    sys.stdout.flush()


def format_number(value: float) -> str:
    """Write a figure with three significant digits, or as a whole number if it is large."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _cell(row: Json, key: str) -> str:
    value = row["medians"][key]
    if value is None:
        return "-"
    ratio = (row["ratios"] or {}).get(key)
    if ratio is None:
        return format_number(value)
    return f"{format_number(value)} ({ratio:.2f}x)"
