"""`splitserve plan`: finds by simulation how many workers of each role some traffic needs."""

import argparse
import math
import statistics
from dataclasses import replace
from random import Random

from splitserve.bench import trace
from splitserve.bench.figures import Goal
from splitserve.bench.outputs import Outputs
from splitserve.bench.trace import Entry
from splitserve.cli.flags.plan import WORKER_FIELDS
from splitserve.cli.server_info import Json, fetch_server_info
from splitserve.client.serve_flags import flag_name
from splitserve.common.rates import Rates
from splitserve.config import DEFAULT_CPU_POOL_TOKENS, WorkerConfig
from splitserve.errors import StartupError
from splitserve.planner import traffic
from splitserve.planner.search import Search, Trial
from splitserve.planner.setup import Profile

_UNMEASURED_LINK_SPEEDUP = 20  # over computing, for a link that nobody has timed
_MIN_BUSY_SECONDS = 5.0  # With less work behind them, a worker's rates are still mostly a guess.


def plan(args: argparse.Namespace) -> None:
    """Search for the smallest fleets, print each as it is tried, and then the advice."""
    Outputs(json=None, plot=args.plot).check(args.trace)
    entries = _entries(args)
    values = _worker_values(args)
    profile = profile_of(values)
    goal = Goal(args.first_token_ms, args.per_token_ms)
    _check_is_reachable(entries, profile, goal, args.attainment)
    print(
        "SIMULATION, of workers with",
        *(f"{flag_name(name)} {values[name]:.9g}" for name in WORKER_FIELDS),
    )
    print("\nprefill  decode  meet both targets  median first token  median per token")
    search = Search(entries, profile, goal, on_trial=_print_trial)
    colocated, split = (
        search.smallest(split=is_split, attainment=args.attainment, max_workers=args.max_workers)
        for is_split in (False, True)
    )
    if colocated or split:
        print(f"\n{_advice(colocated, split)}")
        print(f"The workers were given --target-itl-ms {search.setup.target_itl_ms:g}.")
    if args.plot:
        from splitserve.planner.plot import draw

        try:
            draw(search.trials.values(), args.attainment, args.plot)
        except OSError as error:
            raise StartupError(f"cannot write {args.plot}: {error.strerror}") from error
    if not (colocated or split):
        raise StartupError(f"no fleet of up to {args.max_workers} workers meets the targets")


def _entries(args: argparse.Namespace) -> list[Entry]:
    """Return the requests to simulate."""
    if not args.trace:
        if not (args.input_length and args.output_length and args.rate):
            raise StartupError("give --trace, or --input-length, --output-length and --rate")
        return traffic.poisson(
            Random(0),
            rate=args.rate,
            num_requests=args.requests,
            input_length=args.input_length,
            output_length=args.output_length,
        )
    if args.input_length or args.output_length:
        raise StartupError("--trace has its own lengths: drop --input-length and --output-length")
    entries = trace.read(args.trace)
    if len(entries) > args.requests:
        print(f"Using the first {args.requests} of {len(entries)} requests: see --requests.")
        entries = entries[: args.requests]
    seconds = (entries[-1].timestamp - entries[0].timestamp) / 1e3
    if not args.rate:
        return entries
    if not seconds:
        raise StartupError("--rate: the requests of --trace all arrive at once")
    scale = len(entries) / args.rate / seconds
    return [replace(entry, timestamp=entry.timestamp * scale) for entry in entries]


def _worker_values(args: argparse.Namespace) -> dict[str, float]:
    """Return the value of each flag that describes a worker, whether given or measured."""
    given = {name: value for name in WORKER_FIELDS if (value := getattr(args, name))}
    if "step_ms" not in given:
        values = measured_values(fetch_server_info(args)) | given
    elif "prompt_token_ms" not in given:
        raise StartupError("--step-ms needs --prompt-token-ms")
    else:
        guess = Rates.guess(step=given["step_ms"], token=given["prompt_token_ms"])
        values = {f"{name}_ms": rate for name, rate in guess._asdict().items()}
        values["max_total_tokens"] = DEFAULT_CPU_POOL_TOKENS
        values["max_running_requests"] = WorkerConfig.max_running_requests
        values["chunked_prefill_size"] = WorkerConfig.chunked_prefill_size
        values |= given
    link = _UNMEASURED_LINK_SPEEDUP * 1e3 / values["prompt_token_ms"]
    return {"link_tokens_per_second": link} | values


def measured_values(info: Json) -> dict[str, float]:
    """Return the flags' values for a fleet. Each rate is from the worker that did most of it."""
    workers = [worker for worker in info["workers"] if worker.get("rates", {}).get("step")]
    if not workers:
        raise StartupError("the server has no worker that reports its rates: give --step-ms")
    prefiller = max(workers, key=lambda worker: worker["timing"]["prompt_seconds"])
    decoder = max(workers, key=lambda worker: worker["timing"]["decode_seconds"])
    if sum(worker["timing"]["busy_seconds"] for worker in workers) < _MIN_BUSY_SECONDS:
        print("The server has hardly worked, so its rates are rough. Run `splitserve bench` first.")
    values = {
        f"{name}_ms": 1e3 * (prefiller if name.startswith("prompt") else decoder)["rates"][name]
        for name in Rates._fields
    }
    values["max_total_tokens"] = decoder["pages"]["total"] * decoder["page_size"]
    values["max_running_requests"] = decoder["max_running_requests"]
    values["chunked_prefill_size"] = prefiller["chunked_prefill_size"]
    if links := [speed for worker in workers if (speed := worker["transfers"]["bytes_per_second"])]:
        bytes_per_token = decoder["page_bytes"] / decoder["page_size"]
        values["link_tokens_per_second"] = statistics.median(links) / bytes_per_token
    return values


def profile_of(values: dict[str, float]) -> Profile:
    """Return the worker that these values of the flags describe."""
    return Profile(
        rates=Rates._make(values[f"{name}_ms"] / 1e3 for name in Rates._fields),
        max_total_tokens=int(values["max_total_tokens"]),
        max_running_requests=int(values["max_running_requests"]),
        chunked_prefill_size=int(values["chunked_prefill_size"]),
        link_tokens_per_second=values["link_tokens_per_second"],
    )


def _check_is_reachable(entries: list[Entry], profile: Profile, goal: Goal, share: float) -> None:
    """Raise if too many requests would miss the goal even on a worker of their own."""
    limit = profile.max_total_tokens
    num_fitting = sum(entry.input_length + entry.output_length <= limit for entry in entries)
    if num_fitting < share * len(entries):
        raise StartupError(
            f"only {num_fitting / len(entries):.0%} of the requests fit in a worker's"
            f" --max-total-tokens, which is {limit}"
        )
    step_ms = 1e3 * (profile.rates.step + profile.rates.decode_token)
    if step_ms > goal.per_token_ms:
        raise StartupError(f"--per-token-ms: even a step of one stream takes {step_ms:.3g} ms")
    # A prompt that shares a prefix with an earlier one may be cached.
    seen: set[int] = set()
    num_in_time = 0
    for entry in entries:
        is_new = seen.isdisjoint(entry.hash_ids)
        seen.update(entry.hash_ids)
        seconds = profile.rates.prompt_seconds(0, entry.input_length) if is_new else 0
        num_in_time += 1e3 * seconds <= goal.first_token_ms
    if num_in_time < share * len(entries):
        raise StartupError(
            f"--first-token-ms: even on an idle worker, only {num_in_time / len(entries):.0%} of"
            " the prompts are computed that soon"
        )


def _print_trial(trial: Trial) -> None:
    def milliseconds(value: float) -> str:
        return f"{value:,.0f} ms" if value < math.inf else "never"

    print(
        f"{trial.num_prefill:7}  {trial.num_decode:6}  {trial.attainment:17.1%}"
        f"  {milliseconds(trial.first_token_p50_ms):>18}"
        f"  {milliseconds(trial.per_token_p50_ms):>16}",
        flush=True,
    )


def _advice(colocated: Trial | None, split: Trial | None) -> str:
    """Return which fleet to run. At least one of the two has met the goal."""
    colocated_flags = colocated and f"--prefill 0 --decode {colocated.num_decode}"
    if not split:
        return f"Do not split: run {colocated_flags}."
    split_flags = f"--prefill {split.num_prefill} --decode {split.num_decode}"
    if not colocated:
        return f"Split: run {split_flags}. No colocated fleet that was tried meets the targets."
    if split.num_workers < colocated.num_workers:
        return f"Split: run {split_flags}. Colocated, it takes {colocated.num_workers} workers."
    if split.num_workers == colocated.num_workers:
        return f"Either will do: run {split_flags}, or {colocated_flags}."
    return f"Do not split: run {colocated_flags}. Split, it takes {split_flags}."
