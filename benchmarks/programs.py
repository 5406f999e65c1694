"""Measures the examples' cache hit rate against the best possible, and their time with no cache.

python -m benchmarks.programs [--rounds N] [FLAGS OF serve]
"""

import argparse
import importlib
import statistics
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from splitserve import RuntimeEndpoint
from splitserve.client.local_server import LocalServer
from splitserve.common.page_hash import hash_pages

EXAMPLES = sorted(path.stem for path in Path(__file__).parents[1].glob("examples/*.py"))


@dataclass
class Branch:
    """The tokens of one branch of a Fork request."""

    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    scored: int = 0  # how many of the prompt's last tokens were scored
    cached: int = 0


class PromptTokens(NamedTuple):
    """Counts over all the prompts of a run."""

    total: int
    cached: int
    best_possible: int


class Recorder(RuntimeEndpoint):
    """A back end that keeps every branch's tokens. Its own cache salt makes it begin cold."""

    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.requests: list[dict[int, Branch]] = []
        self._salt = uuid.uuid4().hex

    def run(self, calls, session):
        session.cache_salt = self._salt
        return super().run(calls, session)

    def _responses(self, request, session):
        branches = defaultdict(Branch)
        self.requests.append(branches)
        for message in super()._responses(request, session):
            branch = branches[message.branch]
            branch.prompt += message.prompt_token_ids
            branch.output += [token.token_id for token in message.response.tokens]
            branch.scored += len(message.response.echo.tokens)
            branch.cached += message.response.finish.trace.cached
            yield message

    def tokens(self, page_size: int) -> PromptTokens:
        """Count the prompt tokens, those that were cached, and those that an ideal cache has.

        The ideal cache holds every page of every earlier branch. But as in any cache, the position
        before a token that is sampled or scored must be computed for its logits.
        """
        branches = [request[number] for request in self.requests for number in sorted(request)]
        ideal_cache = set()
        best_possible = 0
        for branch in branches:
            reusable = hash_pages(b"", branch.prompt[: -1 - branch.scored], page_size)
            best_possible += page_size * len(ideal_cache.intersection(reusable))
            ideal_cache.update(hash_pages(b"", branch.prompt + branch.output[:-1], page_size))
        return PromptTokens(
            total=sum(len(branch.prompt) for branch in branches),
            cached=sum(branch.cached for branch in branches),
            best_possible=best_possible,
        )


class Run(NamedTuple):
    """One run of an example."""

    result: list
    seconds: float
    recorder: Recorder


def run(name: str, url: str, key: str | None = None) -> Run:
    """Run an example against a gateway, from a cold cache."""
    with Recorder(url, key) as backend:
        began = time.perf_counter()
        result = importlib.import_module(f"examples.{name}").main(backend)
        return Run(result=result, seconds=time.perf_counter() - began, recorder=backend)


def main() -> None:
    """Print a row for each example."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--page-size", type=int, default=16)
    args, flags = parser.parse_known_args()
    flags.append(f"--page-size={args.page_size}")
    cached_server = LocalServer(flags)
    uncached_server = LocalServer([*flags, "--disable-radix-cache"])
    print("| Program | Hit rate | Best possible | Cache on | Cache off | Speed-up |")
    for name in EXAMPLES:
        cached_runs = []
        uncached_runs = []
        for _ in range(args.rounds):
            cached_runs.append(run(name, cached_server.url, cached_server.api_key))
            uncached_runs.append(run(name, uncached_server.url, uncached_server.api_key))
        assert len({repr(done.result) for done in cached_runs + uncached_runs}) == 1
        on = statistics.median(done.seconds for done in cached_runs)
        off = statistics.median(done.seconds for done in uncached_runs)
        total, cached, best_possible = cached_runs[-1].recorder.tokens(args.page_size)
        rates = f"{cached / total:.1%} | {best_possible / total:.1%}"
        print(f"| {name} | {rates} | {on:.2f} s | {off:.2f} s | {off / on:.1f}x |")
    cached_server.stop()
    uncached_server.stop()


if __name__ == "__main__":
    main()
