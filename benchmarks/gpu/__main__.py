"""Measure the GPU back end against this GPU's own ceilings, and beside transformers.

    python -m benchmarks.gpu [--only CASE ...] [--rehearse]

The models have the shapes of Llama-3-8B and of a quarter of Qwen3-30B-A3B's layers, and random
weights. Each case runs in a process of its own, so that a fault or a hang hides no other result,
and the whole run ends within eight minutes. The exit status is 1 if any check failed, was cut off
or missed its target. `--rehearse` runs toy shapes on the CPU, to test this script: its figures mean
nothing.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Iterator

import torch

from benchmarks.gpu.cases import CASES, measure
from benchmarks.gpu.figure import Figure

TOTAL_SECONDS = 465
SPEED_UP_TARGETS = {"decode, batch 1": 1.5, "decode, batch 64": 1.0}  # over bfloat16


def run_case(name: str, rehearse: bool, seconds: float) -> Iterator[Figure | str]:
    """Run a case in a new process for at most this long, and yield its figures and errors."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(name, rehearse, theirs))
    deadline = time.monotonic() + seconds
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            if (result := ours.recv()) is None:
                return
            yield result
        yield f"cut off after {seconds:.0f} s: run it alone, with --only"
    except EOFError:
        yield "its process died"
    finally:
        process.kill()
        process.join()


def main() -> None:
    """Run every case, and print its figures as they come."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help="Run these cases.")
    parser.add_argument("--rehearse", action="store_true", help="Run toy shapes on the CPU.")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    print("a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name(), flush=True)
    deadline = time.monotonic() + TOTAL_SECONDS
    in_bfloat16: dict[str, float] = {}
    has_passed = True
    for name in args.only or CASES:
        seconds = max(0, deadline - time.monotonic())
        if not args.only:
            seconds = min(seconds, CASES[name].max_seconds)
        for result in run_case(name, args.rehearse, seconds):
            if isinstance(result, str):
                print(f"FAILED  {name}, {result}", flush=True)
                has_passed = False
                continue
            if name == "bfloat16":
                in_bfloat16[result.name] = result.value
            figures = [result]
            target = SPEED_UP_TARGETS.get(result.name)
            if name in ("fp8", "int4") and target and result.name in in_bfloat16:
                speed_up = in_bfloat16[result.name] / result.value
                figures.append(Figure(result.name, speed_up, "times bfloat16's speed", target))
            for figure in figures:
                print(figure._replace(name=f"{name}, {figure.name}"), flush=True)
                has_passed &= figure.meets_target
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
