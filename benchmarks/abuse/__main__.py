"""Check that no request can hurt another: python -m benchmarks.abuse

This starts a split server, with a stream and a loop of small requests beside it, and sends costly
and malformed requests, one case at a time. A case fails if:

- a bystander fails, or waits over 1 s longer than on the quiet server;
- the gateway grows by over 1 GB, or its threads use more CPU time than the case allows;
- a worker is taken for lost, or a traceback is logged;
- a request ends in an unexpected status, or a refusal does not name its cause;
- the gateway's memory budget is not whole again afterwards.

With --short, the slow cases and most of the fuzz are left out, and waits are shown but not judged.
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from benchmarks.abuse import fuzz
from benchmarks.abuse.bystanders import Bystanders, Report, standing_by
from benchmarks.abuse.cases import CASES, Case
from benchmarks.abuse.client import LEFT, Client, Outcome
from benchmarks.abuse.server import API_KEY, Server, serving

_MAX_EXTRA_WAIT_SECONDS = 1.0
_MAX_GROWTH_BYTES = 10**9
_MAX_CASE_SECONDS = 600
_MAX_SETTLING_SECONDS = 60
_MAX_IDLE_CHARGE_BYTES = 5 * 10**6  # what the bystanders themselves may hold
_QUIET_SECONDS = 2
_NUM_SHORT_PROBES = 100
_FAULT_IN_LOG = re.compile(r".*(Traceback|not using the|resuming elsewhere|leaked|restarting).*")
# A refusal begins with the field at fault, or else names the limit or the feature in the way.
_NAMED_CAUSE = r"^\w+(\.[^:]*)?: |context length|model|template|prompt is empty|adapter|commas|MiB"
_COLUMNS = "{:<30} {:>7} {:>7} {:>7} {:>7} {:>9}  {}"


def _fuzz_case(probes: list[fuzz.Probe]) -> Case:
    async def send(client: Client) -> list[Outcome]:
        outcomes = []
        for probe in probes:
            status, message = await probe.send(client)
            outcomes.append(Outcome(status, f"{message} [{probe.label}]"))
        return outcomes

    return Case(
        name="fuzz",
        send=send,
        statuses=(200, 400, 404, LEFT),
        cause=_NAMED_CAUSE,
        max_cpu_seconds=0.2 * len(probes),
    )


class _Run:
    """Runs cases against one server, and judges each."""

    def __init__(
        self, server: Server, bystanders: Bystanders, session: aiohttp.ClientSession, *, short: bool
    ) -> None:
        self._server = server
        self._bystanders = bystanders
        self._session = session
        self._judges_waits = not short
        bystanders.take_report()  # Their first requests find everything cold.
        time.sleep(_QUIET_SECONDS)
        self._quiet = bystanders.take_report()
        self._idle_bytes = server.take_peak_bytes()
        server.take_log()
        print(
            _COLUMNS.format("case", "seconds", "gap s", "reply s", "CPU s", "growth MB", "statuses")
        )
        print(
            _row("(quiet)", _QUIET_SECONDS, self._quiet, cpu_seconds=0, growth_bytes=0, outcomes=[])
        )

    async def run(self, case: Case) -> list[str]:
        """Run a case, print its row, and return what is wrong."""
        started_at = time.monotonic()
        cpu_seconds_before = self._server.gateway_cpu_seconds()
        async with asyncio.timeout(_MAX_CASE_SECONDS):
            outcomes = await case.send(Client(self._server, self._session))
        problems = _judge_outcomes(case, outcomes) + await self._settle()
        report = await asyncio.to_thread(self._bystanders.take_report)
        seconds = time.monotonic() - started_at
        cpu_seconds = self._server.gateway_cpu_seconds() - cpu_seconds_before
        growth_bytes = self._server.take_peak_bytes() - self._idle_bytes
        print(_row(case.name, seconds, report, cpu_seconds, growth_bytes, outcomes))

        problems += report.failures
        problems += [match[0] for match in _FAULT_IN_LOG.finditer(self._server.take_log())]
        if cpu_seconds > case.max_cpu_seconds:
            problems.append(f"the gateway's threads used {cpu_seconds:.1f} s of CPU time")
        if growth_bytes > _MAX_GROWTH_BYTES:
            problems.append(f"the gateway grew by {growth_bytes / 1e6:.0f} MB")
        extra_wait_seconds = max(
            report.longest_gap_seconds - self._quiet.longest_gap_seconds,
            report.longest_reply_seconds - self._quiet.longest_reply_seconds,
        )
        if self._judges_waits and extra_wait_seconds > _MAX_EXTRA_WAIT_SECONDS:
            problems.append(f"a bystander waited {extra_wait_seconds:.1f} s longer")
        return [f"{case.name}: {problem}" for problem in dict.fromkeys(problems)]

    async def _settle(self) -> list[str]:
        """Wait until the gateway and the workers have only the bystanders' requests."""
        deadline = time.monotonic() + _MAX_SETTLING_SECONDS
        while time.monotonic() < deadline:
            metrics = await _get(self._session, "/metrics")
            charged_bytes = _metric(metrics, "splitserve_request_memory_bytes")
            num_sequences = _metric(metrics, "splitserve_worker_requests")
            if charged_bytes < _MAX_IDLE_CHARGE_BYTES and num_sequences <= 4:
                return []
            await asyncio.sleep(0.1)
        return [f"{charged_bytes:.0f} bytes and {num_sequences:.0f} sequences were never freed"]


def _judge_outcomes(case: Case, outcomes: list[Outcome]) -> list[str]:
    problems = []
    for status, message in outcomes:
        if status not in case.statuses:
            problems.append(f"unexpected status {status}: {message:.400}")
        elif status >= 400 and not re.search(case.cause, message):
            problems.append(f"a refusal does not name its cause: {message:.400}")
    return problems


def _row(
    name: str,
    seconds: float,
    report: Report,
    cpu_seconds: float,
    growth_bytes: int,
    outcomes: list[Outcome],
) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    statuses = [f"{count} x {status or 'left'}" for status, count in sorted(counts.items())]
    return _COLUMNS.format(
        name,
        f"{seconds:.1f}",
        f"{report.longest_gap_seconds:.2f}",
        f"{report.longest_reply_seconds:.2f}",
        f"{cpu_seconds:.1f}",
        f"{growth_bytes / 1e6:.0f}",
        ", ".join(statuses),
    )


async def _get(session: aiohttp.ClientSession, path: str) -> str:
    async with session.get(path, headers={"authorization": f"Bearer {API_KEY}"}) as response:
        return await response.text()


def _metric(metrics: str, name: str) -> float:
    """Return the sum of a metric's samples."""
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", metrics, re.MULTILINE)
    return sum(map(float, values))


async def _run_all(server: Server, bystanders: Bystanders, args: argparse.Namespace) -> list[str]:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        probes = fuzz.probes(json.loads(await _get(session, "/openapi.json")), args.seed)
        if args.short:
            probes = random.Random(args.seed).sample(probes, _NUM_SHORT_PROBES)
        run = _Run(server, bystanders, session, short=args.short)
        problems = []
        for case in (*CASES, _fuzz_case(probes)):
            is_chosen = case.name in args.only if args.only else case.is_short or not args.short
            if not is_chosen:
                continue
            try:
                problems += await run.run(case)
            except (aiohttp.ClientError, psutil.Error, TimeoutError) as error:
                return [*problems, f"{case.name}: the gateway has died or frozen: {error!r}"]
        return problems


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*(case.name for case in CASES), "fuzz"]
    parser.add_argument("--only", nargs="+", choices=names, metavar="CASE", help="Run these cases.")
    parser.add_argument("--short", action="store_true", help="Run the form that the tests use.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the fuzz.")
    parser.add_argument("--log", type=Path, help="Keep the server's log in this file.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = args.log or Path(folder, "log")
        with (
            serving(Path(folder), log) as server,
            standing_by(server.url, server.grpc_address) as bystanders,
        ):
            problems = asyncio.run(_run_all(server, bystanders, args))
    if problems:
        raise SystemExit("\n".join(problems))
    print("No request hurt another.")


if __name__ == "__main__":
    main()
