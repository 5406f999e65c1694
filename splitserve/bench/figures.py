"""From timings to a round's figures, and from rounds to medians and ratios."""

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
    """What a request must meet to count as goodput."""

    first_token_ms: float
    per_token_ms: float

    def met_by(self, reply: Reply) -> bool:
        first_ms, each_ms = 1e3 * reply.times[0], 1e3 * (_per_token_s(reply) or 0)
        return first_ms <= self.first_token_ms and each_ms <= self.per_token_ms


def summarize(played: Round, goal: Goal) -> Json:
    replies, wall_s = played.replies, played.wall_s
    figures: Figures = {
        "wall_s": wall_s,
        "requests_per_s": len(replies) / wall_s,
        "goodput_per_s": sum(map(goal.met_by, replies)) / wall_s,
        "prompt_tokens_per_s": sum(reply.prompt_tokens for reply in replies) / wall_s,
        "output_tokens_per_s": sum(reply.tokens for reply in replies) / wall_s,
        **_percentiles("first_token", (reply.times[0] for reply in replies)),
        **_percentiles("per_token", map(_per_token_s, replies)),
        **_percentiles("gap", (b - a for reply in replies for a, b in pairwise(reply.times))),
        **_percentiles("request", (reply.total_s for reply in replies)),
    }
    failures = ({"cause": f.cause, "count": 1, "example": f.detail} for f in played.failures)
    return {
        "succeeded": len(replies),
        "failed": len(played.failures),
        "failures": _by_cause(failures),
        "late_ms": 1e3 * played.late_s,
        "figures": figures,
    }


def compare(rounds: dict[str, list[Json]]) -> dict[str, Json]:
    """Each server's rounds, as one row. The first server is the baseline."""
    rows = {name: _combine(each) for name, each in rounds.items()}
    baseline, *others = rows.values()
    for row in others:
        # Refusing work is a way to finish sooner.
        if not row["failed"] and not baseline["failed"]:
            row["ratios"] = {
                key: _ratio(key, value, baseline["medians"][key])
                for key, value in row["medians"].items()
            }
    return rows


def _per_token_s(reply: Reply) -> float | None:
    """By the server's count of tokens, since an event may hold several."""
    return (reply.times[-1] - reply.times[0]) / (reply.tokens - 1) if reply.tokens > 1 else None


def _percentiles(name: str, seconds: Iterable[float | None]) -> Figures:
    values = [1e3 * each for each in seconds if each is not None]
    cuts = statistics.quantiles(values, n=100, method="inclusive") if values[1:] else values * 99
    return {f"{name}_p{rank}_ms": cuts[rank - 1] if cuts else None for rank in (50, 90, 99)}


def _by_cause(failures: Iterable[Json]) -> list[Json]:
    merged: dict[str, Json] = {}
    for each in failures:
        merged.setdefault(each["cause"], each | {"count": 0})["count"] += each["count"]
    return list(merged.values())


def _combine(rounds: list[Json]) -> Json:
    def median(key: str) -> float | None:
        values = [value for each in rounds if (value := each["figures"][key]) is not None]
        return statistics.median(values) if values else None

    return {
        "succeeded": sum(each["succeeded"] for each in rounds),
        "failed": sum(each["failed"] for each in rounds),
        "failures": _by_cause(failure for each in rounds for failure in each["failures"]),
        "medians": {key: median(key) for key in rounds[0]["figures"]},
        "ratios": None,
        "rounds": list(rounds),
    }


def _ratio(key: str, value: float | None, baseline: float | None) -> float | None:
    """Above 1 is better, for rates and times alike."""
    over, under = (value, baseline) if key.endswith("_per_s") else (baseline, value)
    return over / under if over is not None and under else None
