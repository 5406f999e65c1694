"""What grammar masks add to a decode step of 16 sequences.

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
from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.gateway.schema.options import schema_part
from splitserve.grammar.compiler import backends
from splitserve.grammar.interface import Compiled
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import Grammar, Request, SamplingParams, Score

BATCH, STEPS, PAGES = 16, 200, 16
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
    """Seconds without masks and with them."""
    slices, pairs = [], []
    for index in range(BATCH):
        params = SamplingParams(STEPS, temperature, 1.0, 0, index, frozenset({0}))
        logits_processor = LogitsProcessor(
            Request(tuple(prompt), b"", params), compiled.new_matcher()
        )
        pages = list(range(index * PAGES, (index + 1) * PAGES))
        slices.append(Slice(prompt, 0, pages, params, logits_processor=logits_processor))
    for step in range(STEPS):
        variants = {False: [replace(part, logits_processor=None) for part in slices], True: slices}
        seconds, outputs = {}, {}
        for masked in sorted(variants, reverse=step % 2 == 1):
            began = time.perf_counter()
            outputs[masked] = model.runner.launch(variants[masked]).wait()
            seconds[masked] = time.perf_counter() - began
        pairs.append((seconds[False], seconds[True]))
        tokens = [output.token for output in outputs[True] if isinstance(output, Score)]
        slices = [
            replace(part, tokens=[token], start=part.end)
            for part, token in zip(slices, tokens, strict=True)
        ]
    return pairs[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = Tokenizer(checkpoint.fetch(name, weights=False))
    model = load_model(WorkerConfig(name))
    prompt = tokenizer.encode("The people of our town, as JSON:\n")
    grammar = Grammar("start: @g0", (schema_part(SCHEMA, "schema"),))
    for library, backend in backends(tokenizer, model.spec.vocabulary).items():
        for temperature in (0.0, 1.0):
            pairs = step_pairs(model, prompt, backend.load(backend.compile(grammar)), temperature)
            step = statistics.median(plain for plain, _ in pairs)
            extra = [masked - plain for plain, masked in pairs]
            median, mean = statistics.median(extra), statistics.mean(extra)
            print(
                f"{library} at temperature {temperature:g}: a step takes {step * 1e3:.1f} ms, and"
                f" masks add {median / step:+.1%} (median), {mean / step:+.1%} (mean)"
            )


if __name__ == "__main__":
    main()
