"""Measures the time that grammar masks add to a decode step of 16 sequences.

    python -m benchmarks.masks [--model NAME]

Each step runs twice, with its masks and without, in alternating order, so that a machine's
changing speed falls on both alike.
"""

import argparse
import statistics
import time
from dataclasses import replace

from splitserve.config import WorkerConfig
from splitserve.engine.logits_processor import LogitsProcessor
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.gateway.schema.options import schema_part
from splitserve.grammar.compiler import backends
from splitserve.grammar.interface import Compiled
from splitserve.models.fetch import fetch_model
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import Grammar, Request, SamplingParams, Score

BATCH_SIZE = 16
NUM_STEPS = 200
PAGES_PER_SEQUENCE = 16
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["engineer", "teacher", "doctor"]},
    "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "retired": {"type": "boolean"},
}
ITEM = {
    "type": "object",
    "properties": PERSON,
    "required": [*PERSON],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}


def step_pairs(
    model: LoadedModel, prompt: list[int], compiled: Compiled, temperature: float
) -> list[tuple[float, float]]:
    """Return the seconds of each decode step, without masks and with them."""
    slices = []
    for index in range(BATCH_SIZE):
        params = SamplingParams(
            max_tokens=NUM_STEPS,
            temperature=temperature,
            top_p=1.0,
            top_k=0,
            seed=index,
            end_tokens=frozenset({0}),
        )
        request = Request(prompt=tuple(prompt), namespace=b"", params=params)
        processor = LogitsProcessor(request, compiled.new_matcher())
        pages = list(range(index * PAGES_PER_SEQUENCE, (index + 1) * PAGES_PER_SEQUENCE))
        slices.append(
            Slice(
                tokens=prompt,
                start=0,
                page_table=pages,
                sampling_params=params,
                logits_processor=processor,
            )
        )

    pairs = []
    for step in range(NUM_STEPS):
        plain_slices = [replace(slice_, logits_processor=None) for slice_ in slices]
        if step % 2 == 0:
            plain_seconds, _ = timed_step(model, plain_slices)
            masked_seconds, tokens = timed_step(model, slices)
        else:
            masked_seconds, tokens = timed_step(model, slices)
            plain_seconds, _ = timed_step(model, plain_slices)
        pairs.append((plain_seconds, masked_seconds))
        slices = [
            replace(slice_, tokens=[token], start=slice_.end)
            for slice_, token in zip(slices, tokens, strict=True)
        ]
    return pairs[1:]  # The first step computes the prompt.


def timed_step(model: LoadedModel, slices: list[Slice]) -> tuple[float, list[int]]:
    """Run a step, and return its seconds and the tokens that it sampled."""
    start_time = time.perf_counter()
    outputs = model.runner.launch(slices).wait()
    seconds = time.perf_counter() - start_time
    return seconds, [output.token for output in outputs if isinstance(output, Score)]


def main() -> None:
    """Print the cost of masks for each grammar library, with greedy and random sampling."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = Tokenizer(fetch_model(name, weights=False))
    model = load_model(WorkerConfig(name))
    prompt = tokenizer.encode("The people of our town, as JSON:\n")
    grammar = Grammar("start: @g0", (schema_part(SCHEMA, "schema"),))
    libraries = backends(tokenizer, model.spec.vocab_size)
    for library in ("xgrammar", "llguidance"):  # For outlines, twenty objects are too many states.
        backend = libraries[library]
        for temperature in (0.0, 1.0):
            compiled = backend.load(backend.compile(grammar))
            pairs = step_pairs(model, prompt, compiled, temperature)
            step = statistics.median(plain for plain, _ in pairs)
            extra = [masked - plain for plain, masked in pairs]
            median = statistics.median(extra)
            mean = statistics.mean(extra)
            print(
                f"{library} at temperature {temperature:g}: a step takes {step * 1e3:.1f} ms, and"
                f" masks add {median / step:+.1%} (median), {mean / step:+.1%} (mean)"
            )


if __name__ == "__main__":
    main()
