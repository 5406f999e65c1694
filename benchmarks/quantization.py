"""Measures each quantization's memory, speed, and divergence from 16 bits on real text.

    python -m benchmarks.quantization [--model NAME] [--text FILE]

The variants take turns at each timed step, so that a machine's changing speed falls on all alike.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import psutil
import torch

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.engine.step_inputs import to_batch
from splitserve.models.fetch import fetch_model
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import SamplingParams


class Variant(NamedTuple):
    """The values of --quantization and --kv-cache-dtype for one row of the results."""

    quantization: str | None = None
    kv_cache_dtype: str = "auto"


# The first is the baseline.
VARIANTS = {
    "16 bits": Variant(),
    "int8": Variant(quantization="int8"),
    "fp8": Variant(quantization="fp8"),
    "int4": Variant(quantization="int4"),
    "fp8 KV": Variant(kv_cache_dtype="fp8_e4m3"),
}
NUM_PASSAGES = 6
PASSAGE_LENGTH = 512
CHUNK_LENGTH = 64
PAGE_SIZE = 16
PAGES = list(range(PASSAGE_LENGTH // PAGE_SIZE))
MIN_ARENA_BYTES = 256 << 20
GREEDY = SamplingParams(
    max_tokens=1, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
)
DECODE = Slice(tokens=[5], start=100, page_table=PAGES[:7], sampling_params=GREEDY)
PREFILL = Slice(tokens=[5] * 256, start=0, page_table=PAGES[:16], sampling_params=GREEDY)
STEPS = {"1 stream": [DECODE], "16 streams": [DECODE] * 16, "256 prompt tokens": [PREFILL]}


def logprobs(model: LoadedModel, passage: list[int]) -> Iterator[torch.Tensor]:
    """Yield a model's logprobs at every position of a passage, one chunk of rows at a time."""
    for start in range(0, PASSAGE_LENGTH, CHUNK_LENGTH):
        chunk = Slice(
            tokens=passage[start : start + CHUNK_LENGTH],
            start=start,
            page_table=PAGES,
            sampling_params=GREEDY,
            num_draft_tokens=CHUNK_LENGTH - 1,  # A draft token's row gets logits too.
        )
        yield model.runner.program(to_batch([chunk])).log_softmax(dim=1)


def divergence(models: list[LoadedModel], passages: list[list[int]]) -> list[torch.Tensor]:
    """Return for each model the two results of `compare` with the first, averaged over the text."""
    results = []
    for passage in passages:
        for chunks in zip(*(logprobs(model, passage) for model in models), strict=True):
            results.append([compare(chunks[0], chunk) for chunk in chunks])
    return list(torch.tensor(results).mean(dim=0))


def compare(baseline: torch.Tensor, variant: torch.Tensor) -> list[torch.Tensor]:
    """Return the mean KL divergence in nats, and how often the likeliest token is the same."""
    kl_divergence = (baseline.exp() * (baseline - variant)).sum(dim=1)
    same_top_token = baseline.argmax(dim=1) == variant.argmax(dim=1)
    return [kl_divergence.mean(), same_top_token.float().mean()]


def step_milliseconds(models: list[LoadedModel], slices: list[Slice]) -> list[float]:
    """Return each model's median time for one step."""
    is_prefill = len(slices[0].tokens) > 1
    num_rounds = 5 if is_prefill else 25
    times_by_model: list[list[float]] = [[] for _ in models]
    for _ in range(num_rounds):
        for model, times in zip(models, times_by_model, strict=True):
            began = time.perf_counter()
            model.runner.launch(slices).wait()
            times.append((time.perf_counter() - began) * 1e3)
    return [statistics.median(times) for times in times_by_model]


def arena_bytes() -> int:
    """Return the resident bytes of the CPU kernels' arenas, which hold the weights.

    An arena asks for huge pages, so its mappings are apart from the heap's.
    """
    mappings = psutil.Process().memory_maps(grouped=False)
    return sum(
        mapping.rss
        for mapping in mappings
        if mapping.path == "[anon]" and mapping.size >= MIN_ARENA_BYTES
    )


def read_passages(model: str, file: Path | None) -> list[list[int]]:
    """Return passages of tokens that are spread evenly over a text."""
    language_reference = " ".join(" ".join(topics.values()).split())
    text = file.read_text() if file else language_reference
    tokens = Tokenizer(fetch_model(model, weights=False)).encode(text)
    stride = max(PASSAGE_LENGTH, len(tokens) // NUM_PASSAGES)
    starts = range(0, len(tokens) - PASSAGE_LENGTH, stride)[:NUM_PASSAGES]
    return [tokens[start : start + PASSAGE_LENGTH] for start in starts]


def main() -> None:
    """Load every variant into this process, and print a line of results for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    args = parser.parse_args()
    passages = read_passages(args.model, args.text)
    models = []
    model_bytes = []
    for variant in VARIANTS.values():
        config = WorkerConfig(
            args.model, quantization=variant.quantization, kv_cache_dtype=variant.kv_cache_dtype
        )
        bytes_before = arena_bytes()
        models.append(load_model(config))
        model_bytes.append(arena_bytes() - bytes_before)
    divergences = divergence(models, passages)
    times_by_step = {step: step_milliseconds(models, slices) for step, slices in STEPS.items()}
    for index, name in enumerate(VARIANTS):
        bytes_per_token = models[index].pool[0].nbytes // PAGE_SIZE
        kl_divergence, same_top_token = divergences[index]
        print(
            f"{name:8} {model_bytes[index] / 1e6:.0f} MB, {bytes_per_token} bytes a token;",
            f"KL {kl_divergence:.4f}, same top token {same_top_token:.1%};",
            ", ".join(f"{step} {times[index]:.1f} ms" for step, times in times_by_step.items()),
        )


if __name__ == "__main__":
    main()
