"""Compares steps of the CPU kernels with their floor: the least time that these cores could take.

    python -m benchmarks.floor [--activation-dtype bfloat16] [--models dense moe] [--steps ...]

It measures how fast the tile multiplies from the nearest cache, and how fast memory is read, on all
cores. A machine's speed varies, so each case takes the better of the rates before and after it.
An op's floor is the longer of the times for its multiplications and for its bytes.
Only products with weights, attention and recurrences count, and all else is taken to be free.

The models have a few layers of a published model's shapes, and dummy weights.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import transformers

from benchmarks.shapes import QWEN3_5_27B, QWEN3_30B_A3B, SMOLLM2_1_7B
from splitserve.common.arithmetic import ceil_div
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.batch import NO_STATE_PAGE, Batch
from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.jit import HAS_BF16_DOT
from splitserve.kernels.cpu.op import Kind, floats
from splitserve.kernels.cpu.products.tile import Strided, block_panels, multiply
from splitserve.kernels.cpu.simd import advance, cast, load, prefetch, splat, sum_lanes
from splitserve.kernels.cpu.storage import STAND_INS
from splitserve.system.host import core_count

_PAGE_SIZE = 16
_LONG_PROMPT = 8000
_SHORT_CONTEXT = 128
_NUM_REPEATS = 100_000
_SHARED_SETTINGS = {
    "vocab_size": 4096,  # The real LM head would outweigh these few layers.
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
_MODELS: dict[str, dict[str, Any]] = {
    "dense": SMOLLM2_1_7B | {"num_hidden_layers": 4},
    "moe": QWEN3_30B_A3B | {"num_hidden_layers": 2},
    "hybrid": QWEN3_5_27B,
}


class Rates(NamedTuple):
    """What all cores together do in a second."""

    float32_operations: float
    pair_operations: float
    memory_bytes: float


@numba.njit(nogil=True, _nrt=False)  # type: ignore[untyped-decorator]
def _multiply_in_cache(address: int, like: Any, num_repeats: int) -> None:
    """Multiply 6 rows by 96 steps of 64 columns, again and again."""
    block = floats(address)
    out = Strided(advance(block, 96 * 64), 64)
    left = Strided(advance(out.data, 6 * 64), 96)
    right = block_panels(cast(block, like), None)
    for _ in range(num_repeats):
        multiply(out, out, left, right, 6, 96)


@numba.njit(nogil=True, _nrt=False)  # type: ignore[untyped-decorator]
def _read(address: int, length: int) -> float:
    """Add up float32 values."""
    values = floats(address)
    total = splat(0.0)
    for offset in range(0, length, 16):
        prefetch(values, offset + 1536)
        total = total + load(values, offset)
    return float(sum_lanes(total))


@cache
def _memory(num_threads: int) -> Any:
    return Arena().zeros((num_threads, (1 << 28) // num_threads // 64 * 64)).fill_(2.0**-20)


def measure_rates() -> Rates:
    """Return the best rates of a few runs."""
    num_threads = core_count()
    memory = _memory(num_threads)
    addresses = [row.data_ptr() for row in memory]

    def rate(work: float, function: Callable[[int], Any]) -> float:
        seconds = []
        with ThreadPoolExecutor(num_threads) as threads:
            for _ in range(5):
                began = time.perf_counter()
                list(threads.map(function, addresses))
                seconds.append(time.perf_counter() - began)
        return num_threads * work / min(seconds)

    def tile_rate(name: str, steps_per_lane: int) -> float:
        like = np.empty(0, STAND_INS[name])
        operations = 2 * 6 * 96 * 64 * steps_per_lane * _NUM_REPEATS
        return rate(operations, lambda address: _multiply_in_cache(address, like, _NUM_REPEATS))

    float32_operations = tile_rate("float32", 1)
    return Rates(
        float32_operations=float32_operations,
        pair_operations=tile_rate("pairs", 2) if HAS_BF16_DOT else float32_operations,
        memory_bytes=rate(memory[0].nbytes, lambda address: _read(address, memory.shape[1])),
    )


def count_work(op: Any, batch: Batch, attends_in_pairs: bool) -> tuple[int, int, int]:
    """Count an op's work in a step that has just run, in the units of each of the `Rates`."""
    num_rows = len(batch.output_rows if op["outputs_only"] else batch.tokens)
    in_pairs = False
    if op["kind"] == Kind.LINEAR:
        matrix = op["matrix"]
        num_matrices = min(1, num_rows)
        if op["rows_are_members"]:
            num_rows, num_matrices = _count_members(op["groups"])
        operations = 2 * num_rows * matrix["width"] * matrix["depth"]
        num_bytes = num_matrices * ceil_div(matrix["width"], 16) * matrix["panel_size"]
        in_pairs = "pairs" in list(STAND_INS)[matrix["item_type"]]
    elif op["kind"] == Kind.ATTEND:
        layer = op["attention"]
        lengths = batch.positions.astype(np.int64) + 1
        operations = 4 * layer["num_heads"] * layer["head_dim"] * lengths.sum()
        num_tokens = lengths[batch.row_starts[1:] - 1].sum()
        num_bytes = 4 * layer["num_kv_heads"] * layer["head_dim"] * num_tokens
        in_pairs = attends_in_pairs
    elif op["kind"] == Kind.RECUR:
        layer = op["recurrence"]
        size = layer["num_groups"] * layer["num_heads"] * layer["key_dim"] * layer["value_dim"]
        operations = 7 * num_rows * size
        num_bytes = 8 * (len(batch.row_starts) - 1) * size
    else:
        return 0, 0, 0
    return (0, operations, num_bytes) if in_pairs else (operations, 0, num_bytes)


def _count_members(groups: Any) -> tuple[int, int]:
    """Return how many rows went to experts, and how many experts got any."""
    table = (ctypes.c_int32 * (groups["num_groups"] + 1)).from_address(int(groups["group_starts"]))
    return table[-1], int(np.count_nonzero(np.diff(table)))


def _batch(num_sequences: int, start: int, num_tokens: int) -> Batch:
    """Return a step of sequences that share no page, with logits for the last token of each."""
    num_pages = ceil_div(start + num_tokens, _PAGE_SIZE)
    tokens = np.random.default_rng(start).integers(4096, size=(num_sequences, num_tokens))
    slices = [
        Slice(
            tokens=tokens[sequence].tolist(),
            start=start,
            page_table=list(range(sequence * num_pages, (sequence + 1) * num_pages)),
            sampling_params=None,
            state_table=_state_table(sequence, start, num_pages),
        )
        for sequence in range(num_sequences)
    ]
    batch = to_batch(slices)
    return batch._replace(output_rows=batch.row_starts[1:] - 1)


def _state_table(sequence: int, start: int, num_pages: int) -> list[int]:
    """Return state pages for only the state that a sequence goes on from, and its next one."""
    table = [NO_STATE_PAGE] * num_pages
    table[max(0, start - 1) // _PAGE_SIZE] = sequence
    table[-1] = sequence
    return table


def steps(chunk_size: int) -> dict[str, list[Batch]]:
    """Return the batches of each case."""
    starts = range(0, _LONG_PROMPT, chunk_size)
    return {
        "one": [_batch(1, _SHORT_CONTEXT + step, 1) for step in range(16)],
        "sixteen": [_batch(16, _SHORT_CONTEXT + step, 1) for step in range(8)],
        "chunk": [_batch(1, 0, chunk_size)],
        "long": [_batch(1, start, min(chunk_size, _LONG_PROMPT - start)) for start in starts],
    }


def report(program: Any, batches: list[Batch], args: argparse.Namespace) -> str:
    """Time some steps, and describe them beside their floor."""
    ((tape, _),) = program._recording.segments
    in_pairs = program._recording.kv_type == "pairs"

    def seconds(ops: Any) -> float:
        times = []
        while sum(times) < 1:
            times.append(_seconds_once(program, ops, batches))
        return statistics.median(times)

    rates_before = measure_rates()
    work = []
    began = time.perf_counter()
    for batch in batches:
        program(batch)
        work += [count_work(op, batch, in_pairs) for op in tape]
    total = time.perf_counter() - began
    if total < 5:
        total = seconds(tape)
    rates = Rates._make(map(max, rates_before, measure_rates()))
    floor = (np.array(work) / rates).max(axis=1).sum()
    text = f"{1e3 * total:.1f} ms, floor {1e3 * floor:.1f} ms, {floor / total:.0%}"
    text += " at " + ", ".join(
        f"{rate / 1e9:.0f} G {name}" for name, rate in rates._asdict().items()
    )
    if args.profile:
        for kind in np.unique(tape["kind"]):
            share = _seconds_once(program, tape[tape["kind"] == kind], batches) / total
            text += f"; {Kind(kind).name.lower()} {share:.1%}" if share > 0.003 else ""
    return text


def _seconds_once(program: Any, ops: Any, batches: list[Batch]) -> float:
    began = time.perf_counter()
    for batch in batches:
        program._runner.replay(ops, batch, num_plans=len(program._recording.plans))
    return time.perf_counter() - began


def main() -> None:
    """Print a line for each model and case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activation-dtype", default="auto", choices=("auto", "bfloat16"))
    parser.add_argument("--chunked-prefill-size", type=int, default=256)
    parser.add_argument("--models", nargs="+", default=list(_MODELS), choices=list(_MODELS))
    parser.add_argument("--steps", nargs="+", default=["one", "sixteen", "chunk", "long"])
    parser.add_argument("--profile", action="store_true", help="also time each kind of op alone")
    args = parser.parse_args()
    cases = steps(args.chunked_prefill_size)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            settings = _MODELS[name] | _SHARED_SETTINGS
            transformers.AutoConfig.for_model(**settings).save_pretrained(folder)
            config = WorkerConfig(
                folder,
                load_format="dummy",
                activation_dtype=args.activation_dtype,
                max_total_tokens=2 * _LONG_PROMPT,
                max_running_requests=16,
                chunked_prefill_size=args.chunked_prefill_size,
            )
            model = load_model(config)
        model.pool.fill_(0.01)  # Memory that was never written would all be one page of zeros.
        for case in args.steps:
            print(f"{name}, {case}:", report(model.runner.program, cases[case], args))


if __name__ == "__main__":
    main()
