"""The examples' cache hit rate against the best possible, and their time with the cache off.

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

from splitserve import RuntimeEndpoint
from splitserve.client.local_server import LocalServer
from splitserve.common.page_hash import hash_pages

EXAMPLES = sorted(path.stem for path in Path(__file__).parents[1].glob("examples/*.py"))


@dataclass
class Branch:
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    scored: int = 0
    cached: int = 0


class Recorder(RuntimeEndpoint):
    """Keeps every branch's tokens. It has a cache salt of its own, so it begins cold."""

    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.requests: list[dict[int, Branch]] = []
        self._salt = uuid.uuid4().hex

    def run(self, calls, session):
        session.cache_salt = self._salt
        return super().run(calls, session)

    def _responses(self, request, session):
        self.requests.append(branches := defaultdict(Branch))
        for each in super()._responses(request, session):
            branch = branches[each.branch]
            branch.prompt += each.prompt_token_ids
            branch.output += [token.token_id for token in each.response.tokens]
            branch.scored += len(each.response.echo.tokens)
            branch.cached += each.response.finish.trace.cached
            yield each

    def tokens(self, page_size: int) -> tuple[int, int, int]:
        """Of all prompts: in all, found in a cache, and found in one that is never late or full.

        That one has every page of every earlier branch. But as in any cache, the position before
        a token that is sampled or scored must be run for its logits.
        """
        branches = [own[number] for own in self.requests for number in sorted(own)]
        held, best = set(), 0
        for branch in branches:
            reusable = hash_pages(b"", branch.prompt[: -1 - branch.scored], page_size)
            best += page_size * len(held.intersection(reusable))
            held.update(hash_pages(b"", branch.prompt + branch.output[:-1], page_size))
        return sum(len(b.prompt) for b in branches), sum(b.cached for b in branches), best


def run(name: str, url: str, key: str | None = None) -> tuple[list, float, Recorder]:
    with Recorder(url, key) as backend:
        began = time.perf_counter()
        result = importlib.import_module(f"examples.{name}").main(backend)
        return result, time.perf_counter() - began, backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--page-size", type=int, default=16)
    args, flags = parser.parse_known_args()
    flags.append(f"--page-size={args.page_size}")
    servers = LocalServer(flags), LocalServer([*flags, "--disable-radix-cache"])
    print("| Program | Hit rate | Best possible | Cache on | Cache off | Speed-up |")
    for name in EXAMPLES:
        rounds = [[run(name, s.url, s.api_key) for s in servers] for _ in range(args.rounds)]
        assert len({repr(result) for both in rounds for result, _, _ in both}) == 1
        on, off = (statistics.median(each[1] for each in own) for own in zip(*rounds, strict=True))
        total, cached, best = rounds[-1][0][2].tokens(args.page_size)
        rates, times = f"{cached / total:.1%} | {best / total:.1%}", f"{on:.2f} s | {off:.2f} s"
        print(f"| {name} | {rates} | {times} | {off / on:.1f}x |")
    for server in servers:
        server.stop()


if __name__ == "__main__":
    main()
