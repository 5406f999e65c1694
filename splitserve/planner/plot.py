"""Plots the fleets that a search has tried: how many requests met the goal, by the fleet's size."""

from collections.abc import Collection
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from splitserve.planner.search import Trial


def draw(trials: Collection[Trial], attainment: float, path: Path) -> None:
    """Draw the best fleet of each size and kind into an image file."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for label, is_split in (("split (prefill + decode)", True), ("colocated", False)):
        best = {
            trial.num_workers: trial
            for trial in sorted(trials, key=lambda trial: (trial.num_workers, trial.attainment))
            if bool(trial.num_prefill) == is_split
        }
        axes.plot(list(best), [trial.attainment for trial in best.values()], "o-", label=label)
        for trial in best.values() if is_split else ():
            axes.annotate(
                f"{trial.num_prefill}+{trial.num_decode}",
                (trial.num_workers, trial.attainment),
                xytext=(4, -12),
                textcoords="offset points",
                fontsize=8,
            )
    axes.axhline(attainment, color="grey", linestyle="--", label="wanted")
    axes.set(title="Simulated", xlabel="workers", ylabel="requests that meet both targets")
    axes.set_ylim(-0.08, 1.05)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
