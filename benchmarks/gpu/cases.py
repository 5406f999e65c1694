"""The models that the GPU benchmark loads, and the checks that it runs on each."""

import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import transformers

from benchmarks.gpu import checks
from benchmarks.gpu.figure import Figure
from benchmarks.gpu.timing import MIN_VOCAB_SIZE, Bench
from benchmarks.shapes import LLAMA_3_8B, QWEN3_30B_A3B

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
    "experts": Case(
        (checks.decode, checks.prefill), shape=QWEN3_30B_A3B | {"num_hidden_layers": 12}
    ),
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
