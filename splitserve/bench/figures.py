"""Computes a round's figures from its timings, and compares servers over their rounds."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from splitserve.bench.connection import Reply
from splitserve.bench.driver import Round
from splitserve.bench.load import Json

Figures = dict[str, float | None]  # None where there was nothing to measure


@dataclass(frozen=True)
class Goal:
    """The latency targets that a request must meet to count as goodput."""

    first_token_ms: float
    per_token_ms: float

    def met_by(self, reply: Reply) -> bool:
        """Return whether a reply meets both targets."""
        first_token_ms = 1e3 * reply.times[0]
        per_token_ms = 1e3 * (_per_token_s(reply) or 0)
        return first_token_ms <= self.first_token_ms and per_token_ms <= self.per_token_ms


def summarize(played: Round, goal: Goal) -> Json:
    """Return one round's counts and figures, in the form that the JSON report has."""
    replies = played.replies
    wall_s = played.wall_s
    gaps = (later - earlier for reply in replies for earlier, later in pairwise(reply.times))
    figures: Figures = {
        "wall_s": wall_s,
        "requests_per_s": len(replies) / wall_s,
        "goodput_per_s": sum(map(goal.met_by, replies)) / wall_s,
        "prompt_tokens_per_s": sum(reply.prompt_tokens for reply in replies) / wall_s,
        "output_tokens_per_s": sum(reply.output_tokens for reply in replies) / wall_s,
        **_percentiles("first_token", (reply.times[0] for reply in replies)),
        **_percentiles("per_token", map(_per_token_s, replies)),
        **_percentiles("gap", gaps),
        **_percentiles("request", (reply.total_s for reply in replies)),
    }
    failures = (
        {"cause": failure.cause, "count": 1, "example": failure.detail}
        for failure in played.failures
    )
    return {
        "succeeded": len(replies),
        "failed": len(played.failures),
        "failures": _by_cause(failures),
        "late_ms": 1e3 * played.late_s,
        "figures": figures,
    }


def compare(rounds: dict[str, list[Json]]) -> dict[str, Json]:
    """Combine each server's rounds into one row, with its ratios to the first server."""
    rows = {name: _combine(summaries) for name, summaries in rounds.items()}
    baseline, *others = rows.values()
    for row in others:
        # A server that refuses requests finishes sooner, so its ratios would mislead.
        if not row["failed"] and not baseline["failed"]:
            row["ratios"] = {
                key: _ratio(key, value, baseline["medians"][key])
                for key, value in row["medians"].items()
            }
    return rows


def _per_token_s(reply: Reply) -> float | None:
    """Return the mean time for each token after the first, or None if there is only one.

    This uses the server's count of tokens, because one event may hold several.
    """
    if reply.output_tokens <= 1:
        return None
    return (reply.times[-1] - reply.times[0]) / (reply.output_tokens - 1)


def _percentiles(name: str, seconds: Iterable[float | None]) -> Figures:
    """Return the 50th, 90th and 99th percentiles of the times that are known, in milliseconds."""
    values = [1e3 * value for value in seconds if value is not None]
    if len(values) > 1:
        cuts = statistics.quantiles(values, n=100, method="inclusive")
    else:  # `quantiles` needs two values.
        cuts = values * 99
    return {
        f"{name}_p{percentile}_ms": cuts[percentile - 1] if cuts else None
        for percentile in (50, 90, 99)
    }


def _by_cause(failures: Iterable[Json]) -> list[Json]:
    """Add up the counts of failures that have the same cause, and keep the first example."""
    merged: dict[str, Json] = {}
    for failure in failures:
        total = merged.setdefault(failure["cause"], failure | {"count": 0})
        total["count"] += failure["count"]
    return list(merged.values())


def _combine(summaries: list[Json]) -> Json:
    """Return the totals and the median figures of one server's rounds."""

    def median(key: str) -> float | None:
        values = [summary["figures"][key] for summary in summaries]
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else None

    return {
        "succeeded": sum(summary["succeeded"] for summary in summaries),
        "failed": sum(summary["failed"] for summary in summaries),
        "failures": _by_cause(failure for summary in summaries for failure in summary["failures"]),
        "medians": {key: median(key) for key in summaries[0]["figures"]},
        "ratios": None,
        "rounds": list(summaries),
    }


def _ratio(key: str, value: float | None, baseline: float | None) -> float | None:
    """Compare a figure with the baseline's, so that above 1 is better for rates and times alike."""
    if value is None or baseline is None:
        return None
    if key.endswith("_per_s"):
        return value / baseline if baseline else None
    return baseline / value if value else None
