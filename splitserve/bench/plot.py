"""Plots a benchmark, with a panel for each main figure and a bar for each workload and server."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from splitserve.bench.display import LABELS, format_number
from splitserve.bench.load import Json

_PANELS = (
    "output_tokens_per_s",
    "first_token_p50_ms",
    "per_token_p50_ms",
    "goodput_per_s",
    "first_token_p99_ms",
    "gap_p99_ms",
)


def draw(workloads: dict[str, Json], path: Path) -> None:
    """Draw the `workloads` of a report into an image file."""
    names = list(next(iter(workloads.values())))
    height = 2.5 + 0.45 * len(workloads) * (len(names) + 0.5)
    with rc_context({"text.parse_math": False}):  # A server's name may have a $.
        figure = Figure(figsize=(13, height), layout="constrained")
        for index, key in enumerate(_PANELS, 1):
            _panel(figure.add_subplot(2, 3, index), key, workloads)
        legend = [Patch(color=f"C{index}", label=name) for index, name in enumerate(names)]
        figure.legend(handles=legend, loc="outside upper center", ncols=len(names), frameon=False)
        figure.savefig(path, dpi=120)


def _panel(axes: Axes, key: str, workloads: dict[str, Json]) -> None:
    for position, rows in enumerate(workloads.values()):
        thickness = 0.8 / len(rows)
        for index, row in enumerate(rows.values()):
            value = row["medians"][key]
            failed = row["failed"]
            middle = position - 0.4 + thickness * (index + 0.5)
            hatch = "//" if failed else None
            bar = axes.barh(middle, value or 0, thickness, color=f"C{index}", hatch=hatch)
            label = "-" if value is None else format_number(value)
            if failed:
                label += f" ({failed} failed)"
            axes.bar_label(bar, [label], padding=3, fontsize=8)
    better = "higher" if key.endswith("_per_s") else "lower"
    axes.set_title(f"{LABELS[key]} ({better} is better)", fontsize=10)
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
