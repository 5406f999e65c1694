"""Measures the recurrence's share of the time on the CPU, at the layer shapes of Qwen3.5-27B.

    python -m benchmarks.recurrence [--prompt 512] [--contexts 512 8192 65536]

The model has one period of that model's layers, three delta nets and one attention, with dummy
weights. After a step has run, each kind of op on its tape is replayed and timed alone. The
recurrence includes its convolution and gates, and the storing of snapshots as a server plans them.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import transformers

from benchmarks.shapes import QWEN3_5_27B
from splitserve.common.arithmetic import ceil_div
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.cpu.op import Kind

_PAGE_SIZE = 16
_NUM_ROUNDS = 5
_MODEL = QWEN3_5_27B | {
    "vocab_size": 1024,  # The real LM head would outweigh these few layers.
    "dtype": "bfloat16",
}
_PARTS = {
    "whole step": list(Kind),
    "recurrence": [Kind.RECUR, Kind.KEEP_INPUTS],
    "attention": [Kind.ATTEND],
}


def time_parts(program: Any, start: int, num_tokens: int) -> dict[str, float]:
    """Return the median seconds that each of `_PARTS` takes in a step of one sequence."""
    num_pages = ceil_div(start + num_tokens, _PAGE_SIZE)
    state_table = [0] * num_pages
    # A prompt leaves snapshots at doubling distances from its end.
    for page, distance in enumerate((1, 2, 3, 5, 9, 17)[:num_pages], start=1):
        state_table[-min(distance, num_pages)] = page
    slice_ = Slice([7] * num_tokens, start, list(range(num_pages)), None, state_table=state_table)
    batch = to_batch([slice_])
    batch = batch._replace(output_rows=batch.row_starts[1:] - 1)
    program(batch)
    ((tape, _),) = program._recording.segments

    def seconds(ops: Any) -> float:
        started = time.perf_counter()
        program._runner.replay(ops, batch, num_plans=len(program._recording.plans))
        return time.perf_counter() - started

    # Each round takes the parts in turn, so that none finds its data in the processor's caches.
    tapes = {name: tape[np.isin(tape["kind"], kinds)] for name, kinds in _PARTS.items()}
    rounds = [{name: seconds(ops) for name, ops in tapes.items()} for _ in range(_NUM_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in _PARTS}


def main() -> None:
    """Print a row for a prompt, and one for a decoded token at each context."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 8192, 65536])
    args = parser.parse_args()
    context = max(args.prompt, *args.contexts) + _PAGE_SIZE
    with tempfile.TemporaryDirectory() as folder:
        settings = _MODEL | {"max_position_embeddings": context}
        transformers.AutoConfig.for_model(**settings).save_pretrained(folder)  # type: ignore[arg-type]
        config = WorkerConfig(
            folder,
            load_format="dummy",
            max_total_tokens=context,
            max_running_requests=4,
            chunked_prefill_size=args.prompt,
        )
        model = load_model(config)
    model.pool.fill_(0.01)  # Memory that was never written would all be one page of zeros.
    steps = {f"prompt of {args.prompt}": (0, args.prompt)}
    steps |= {f"token at {length}": (length, 1) for length in args.contexts}
    for name, (start, num_tokens) in steps.items():
        times = time_parts(model.runner.program, start, num_tokens)
        cells = [f"{part} {1e3 * seconds:.2f} ms" for part, seconds in times.items()]
        share = times["recurrence"] / times["whole step"]
        print(f"{name}:", ", ".join(cells), f"(recurrence {share:.1%})")


if __name__ == "__main__":
    main()
