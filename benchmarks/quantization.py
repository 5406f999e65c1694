"""Each quantization's memory, speed, and divergence from 16 bits on real text.

    python -m benchmarks.quantization [--model NAME] [--text FILE]

The variants take turns at each timed step, so that a machine's changing speed falls on all alike.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch

from splitserve.config import WorkerConfig
from splitserve.engine.runner import to_batch
from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import SamplingParams

VARIANTS = {
    "16 bits": (None, "auto"),
    "int8": ("int8", "auto"),
    "fp8": ("fp8", "auto"),
    "int4": ("int4", "auto"),
    "fp8 KV": (None, "fp8_e4m3"),
}
PASSAGES, LENGTH, ROWS = 6, 512, 64
GREEDY, PAGES = SamplingParams(1, 0.0, 1.0, 0, 0, frozenset()), list(range(LENGTH // 16))
STEPS = {
    "1 stream": [Slice([5], 100, PAGES[:7], GREEDY)],
    "16 streams": [Slice([5], 100, PAGES[:7], GREEDY)] * 16,
    "256 prompt tokens": [Slice([5] * 256, 0, PAGES[:16], GREEDY)],
}


def logprobs(model: LoadedModel, passage: list[int]) -> Iterator[torch.Tensor]:
    for start in range(0, LENGTH, ROWS):
        part = Slice(passage[start : start + ROWS], start, PAGES, GREEDY, drafted=ROWS - 1)
        yield model.runner.program(to_batch([part])).log_softmax(dim=1)


def divergence(models: list[LoadedModel], passages: list[list[int]]) -> list[torch.Tensor]:
    """From the first: the mean KL in nats, and how often the likeliest token is the same."""
    rows = [
        [
            [
                (each[0].exp() * (each[0] - own)).sum(1).mean(),
                (each[0].argmax(1) == own.argmax(1)).float().mean(),
            ]
            for own in each
        ]
        for passage in passages
        for each in zip(*(logprobs(model, passage) for model in models), strict=True)
    ]
    return list(torch.tensor(rows).mean(0))


def milliseconds(models: list[LoadedModel], slices: list[Slice]) -> list[float]:
    def timed(model: LoadedModel) -> float:
        began = time.perf_counter()
        model.runner.launch(slices).wait()
        return (time.perf_counter() - began) * 1e3

    rounds = [list(map(timed, models)) for _ in range(5 if len(slices[0].tokens) > 1 else 25)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def huge_page_bytes() -> int:
    """The arena asks for huge pages, so its mappings are apart from the heap's."""
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(each.rss for each in maps if each.path == "[anon]" and each.size >= 256 << 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else " ".join(" ".join(topics.values()).split())
    tokens = Tokenizer(checkpoint.fetch(args.model, weights=False)).encode(text)
    starts = range(0, len(tokens) - LENGTH, max(LENGTH, len(tokens) // PASSAGES))
    models, sizes = [], []
    for weights, kv in VARIANTS.values():
        before = huge_page_bytes()
        models.append(load_model(WorkerConfig(args.model, quantization=weights, kv_cache_dtype=kv)))
        sizes.append(huge_page_bytes() - before)
    distances = divergence(models, [tokens[start : start + LENGTH] for start in starts[:PASSAGES]])
    times = {name: milliseconds(models, slices) for name, slices in STEPS.items()}
    for index, (name, model) in enumerate(zip(VARIANTS, models, strict=True)):
        print(
            f"{name:8} {sizes[index] / 1e6:.0f} MB, {model.pool[0].nbytes // 16} bytes a token;",
            "KL {:.4f}, same top token {:.1%};".format(*distances[index]),
            ", ".join(f"{step} {own[index]:.1f} ms" for step, own in times.items()),
        )


if __name__ == "__main__":
    main()
