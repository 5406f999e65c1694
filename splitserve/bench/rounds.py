"""Runs a benchmark on several servers in turn, round after round.

That way, a change in the machine's speed affects them all.
"""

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
    """Run the rounds. After each, call `record` with the comparison of the servers so far."""
    summaries: dict[str, list[Json]] = {target.name: [] for target in targets}
    with progress.bar(transient=True) as bar:
        task = bar.add_task(load.name, total=load.num_requests * rounds * len(targets))
        for index in range(rounds):
            for target in targets:
                description = f"{load.name}, round {index + 1} of {rounds}, {target.name}"
                bar.update(task, description=description)
                # Each server gets the same prompts, and no earlier round has left them cached.
                requests = load.make(f"{seed}{load.name}{index}")
                played = await driver.play(target, requests, partial(bar.advance, task))
                summaries[target.name].append(figures.summarize(played, goal))
            record(figures.compare(summaries))
