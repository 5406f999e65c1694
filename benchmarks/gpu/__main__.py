"""Measure the GPU back end against this GPU's own ceilings, and beside transformers.

    python -m benchmarks.gpu [--only CASE ...] [--rehearse]

The models have the shapes of Llama-3-8B and of a quarter of Qwen3-30B-A3B's layers, and random
weights. Each case runs in a process of its own, so that a fault or a hang hides no other result,
and the whole run ends within eight minutes. The exit status is 1 if any check failed, was cut off
or missed its target. `--rehearse` runs toy shapes on the CPU, to test this script: its figures mean
nothing.
"""

import argparse
import logging
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.gpu import checks
from benchmarks.gpu.figure import Figure
from benchmarks.gpu.timing import MIN_VOCAB_SIZE, Bench

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
TOY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": MIN_VOCAB_SIZE,
}
TOTAL_SECONDS = 465
SPEED_UP_TARGETS = {"decode, batch 1": 1.5, "decode, batch 64": 1.0}  # over bfloat16


class Case(NamedTuple):
    """Checks that share a process and a model."""

    checks: tuple[Callable[[Bench], Iterator[Figure]], ...]
    shape: dict[str, Any] = LLAMA_3_8B
    settings: dict[str, Any] | None = None
    max_seconds: float = 90


CASES = {
    "bfloat16": Case(
        (
            checks.ceilings,
            checks.decode_against_bandwidth,
            checks.sampling,
            checks.prefill_against_matmul,
            checks.idle,
        ),
        max_seconds=240,  # It may have to compile FlashInfer's kernels.
    ),
    "transfer": Case((checks.transfer, checks.link)),
    "fp8": Case((checks.decode, checks.prefill), settings={"quantization": "fp8"}),
    "int4": Case((checks.decode, checks.prefill), settings={"quantization": "int4"}),
    "experts": Case((checks.decode, checks.prefill), shape=QWEN3_MOE),
    "fp8 activations": Case(
        (checks.decode, checks.prefill), settings={"quantization": "fp8", "activation_dtype": "fp8"}
    ),
    "transformers": Case((checks.in_transformers,)),
}


def measure(name: str, rehearse: bool, results: Connection) -> None:
    """Run a case's checks in this process. Send each figure, or the text of an error."""
    logging.basicConfig(stream=sys.stdout, format=f"{'':7} {name}, %(message)s")
    logging.getLogger("splitserve.engine.startup.backends").setLevel(logging.INFO)
    case = CASES[name]
    settings = dict(case.settings or {})
    shape = case.shape
    if rehearse:
        settings.pop("activation_dtype", None)  # A CPU has no such mode.
        shape = shape | TOY
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=40960)
        config.save_pretrained(folder)
        bench = Bench(folder, device="cpu" if rehearse else "cuda", settings=settings)
        for check in case.checks:
            try:
                for figure in check(bench):
                    results.send(figure)
            except Exception:
                results.send(f"{check.__name__}\n{traceback.format_exc()}")
    results.send(None)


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
