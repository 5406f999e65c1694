"""Servers take turns, so that a change in the machine's speed falls on all of them."""

from collections.abc import Callable
from functools import partial

from splitserve.bench import driver, figures
from splitserve.bench.load import Json, Load
from splitserve.bench.target import Target
from splitserve.observability import progress


async def take_turns(
    targets: list[Target],
    load: Load,
    goal: figures.Goal,
    rounds: int,
    seed: int,
    record: Callable[[dict[str, Json]], None],
) -> None:
    """Calls `record` with the comparison so far, whenever every server has had a round."""
    summaries: dict[str, list[Json]] = {target.name: [] for target in targets}
    with progress.bar(transient=True) as bar:
        task = bar.add_task(load.name, total=load.requests * rounds * len(targets))
        for turn in range(rounds):
            for target in targets:
                where = f"{load.name}, round {turn + 1} of {rounds}, {target.name}"
                bar.update(task, description=where)
                # The same prompts for each server, and none that an earlier round left cached.
                requests = load.make(f"{seed}{load.name}{turn}")
                played = await driver.play(target, requests, partial(bar.advance, task))
                summaries[target.name].append(figures.summarize(played, goal))
            record(figures.compare(summaries))
