"""Measures the memory, speed and accuracy of each quantization and numerics mode.

    python -m benchmarks.quantization [--model NAME] [--text FILE]

Accuracy is the divergence from transformers in float32, on real text.
The variants take turns at each timed step, so that a machine's changing speed falls on all alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, TypeAlias

import psutil
import torch
import transformers

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.engine.step_inputs import to_batch
from splitserve.models.fetch import fetch_model
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import SamplingParams


class Variant(NamedTuple):
    """The flags for one row of the results."""

    quantization: str | None = None
    activation_dtype: str = "auto"
    kv_cache_dtype: str = "auto"


VARIANTS = {
    "16 bits": Variant(),
    "16 bits, bfloat16 mode": Variant(activation_dtype="bfloat16"),
    "int8": Variant(quantization="int8"),
    "int8, int8 mode": Variant(quantization="int8", activation_dtype="int8"),
    "int4": Variant(quantization="int4"),
    "int4, int8 mode": Variant(quantization="int4", activation_dtype="int8"),
    "fp8": Variant(quantization="fp8"),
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

Scorer: TypeAlias = Callable[[list[int]], torch.Tensor]


def served_logprobs(model: LoadedModel, passage: list[int]) -> torch.Tensor:
    """Return a model's logprobs at every position of a passage."""
    chunks = []
    for start in range(0, PASSAGE_LENGTH, CHUNK_LENGTH):
        chunk = Slice(
            tokens=passage[start : start + CHUNK_LENGTH],
            start=start,
            page_table=PAGES,
            sampling_params=GREEDY,
            num_draft_tokens=CHUNK_LENGTH - 1,  # A draft token's row gets logits too.
        )
        chunks.append(model.runner.program(to_batch([chunk])).log_softmax(dim=1))
    return torch.cat(chunks)


def load_reference(name: str, dtype: torch.dtype) -> Scorer:
    """Load a model in transformers, and return a function that gives its logprobs."""
    folder = fetch_model(name, weights=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def logprobs(passage: list[int]) -> torch.Tensor:
        with torch.inference_mode():
            logits: torch.Tensor = model(torch.tensor([passage])).logits[0]
        return logits.float().log_softmax(dim=1)

    return logprobs


def divergence(scorer: Scorer, passages: list[list[int]], baselines: list[torch.Tensor]) -> str:
    """Describe the mean KL divergence in nats, and how often the likeliest token is the same."""
    kl_divergences = []
    agreements = []
    for passage, baseline in zip(passages, baselines, strict=True):
        logprobs = scorer(passage)
        kl_divergences.append((baseline.exp() * (baseline - logprobs)).sum(dim=1))
        agreements.append(baseline.argmax(dim=1) == logprobs.argmax(dim=1))
    kl_divergence = torch.cat(kl_divergences).mean()
    return f"KL {kl_divergence:.2g}, same top token {torch.cat(agreements).float().mean():.1%}"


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
        config = WorkerConfig(args.model, **variant._asdict())
        bytes_before = arena_bytes()
        models.append(load_model(config))
        model_bytes.append(arena_bytes() - bytes_before)
    times_by_step = {step: step_milliseconds(models, slices) for step, slices in STEPS.items()}
    baselines = list(map(load_reference(args.model, torch.float32), passages))
    in_bfloat16 = load_reference(args.model, torch.bfloat16)
    print("transformers in bfloat16:", divergence(in_bfloat16, passages, baselines))
    for index, name in enumerate(VARIANTS):
        model = models[index]
        bytes_per_token = model.pool[0].nbytes // PAGE_SIZE
        print(
            f"{name}: {model_bytes[index] / 1e6:.0f} MB, {bytes_per_token} bytes a token;",
            divergence(partial(served_logprobs, model), passages, baselines) + ";",
            ", ".join(f"{step} {times[index]:.1f} ms" for step, times in times_by_step.items()),
        )


if __name__ == "__main__":
    main()
