"""How many real JSON schemas are accepted, and whether their masks are right.

    python -m benchmarks.schemas FILE.jsonl

Each line has `name`, `schema`, and `tests`: a list of `valid` and `data`. Besides those, random
walks through each mask are checked with the jsonschema package.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

from splitserve.errors import InvalidRequestError
from splitserve.gateway.schema.options import schema_part
from splitserve.grammar.compiler import GrammarCompiler, backends
from splitserve.grammar.interface import Compiled, mask_words
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import Grammar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Masks:
    """Follows a compiled grammar through its masks alone, as sampling does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._words = np.zeros(mask_words(tokenizer.size), np.int32)
        texts = self._texts = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        # A uniform walk would never leave a string.
        self._closing = np.array([any(byte in text for byte in b'"]},') for text in texts])
        self._short = np.array([len(text) == 1 for text in texts])

    def allows(self, compiled: Compiled, text: str) -> bool:
        """In the tokenizer's own tokens, but where a mask insists on another cut, in that."""
        matcher, data, at = compiled.new_matcher(), text.encode(), 0
        tokens = self._tokenizer.encode_fragment(text)
        starts = accumulate((len(self._texts[token]) for token in tokens), initial=0)
        usual = dict(zip(starts, tokens, strict=False))
        while at < len(data):
            matcher.write_mask(self._words)
            allowed = self._allowed()
            if at in usual and allowed[usual[at]]:
                token = usual[at]
            elif fitting := [
                t for t in np.flatnonzero(allowed) if data.startswith(self._texts[t], at)
            ]:
                token = int(max(fitting, key=lambda each: len(self._texts[each])))
            else:
                return False
            matcher.accept(token)
            at += len(self._texts[token])
        return matcher.write_mask(self._words)

    def walks(self, compiled: Compiled, count: int, steps: int = 400) -> Iterator[str]:
        """The texts of those seeded walks that came to an end."""
        for seed in range(count):
            rng, matcher, text = random.Random(seed), compiled.new_matcher(), b""
            for _ in range(steps):
                may_end = matcher.write_mask(self._words)
                allowed = self._allowed()
                if may_end and (rng.random() < 0.3 or not allowed.any()):
                    yield text.decode(errors="replace")
                    break
                liked = allowed & rng.choice([self._closing, self._short, self._short, allowed])
                token = int(rng.choice(np.flatnonzero(liked if liked.any() else allowed)))
                matcher.accept(token)
                text += self._tokenizer.token_bytes(token)

    def _allowed(self) -> np.ndarray:
        bits = np.unpackbits(self._words.view(np.uint8), bitorder="little")
        return bits[: self._tokenizer.size].view(bool)


def is_valid(schema: dict[str, Any], text: str) -> bool:
    kind = jsonschema.validators.validator_for(schema)
    try:
        instance = json.loads(text)
    except ValueError:
        return False
    return bool(kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(instance))


async def measure(cases: list[Any], compiler: GrammarCompiler, masks: Masks, walks: int) -> int:
    counts: Counter[str] = Counter()
    seconds = []
    for case in cases:
        schema, began = case["schema"], time.perf_counter()
        try:
            compiled = await compiler.get(Grammar("start: @g0", (schema_part(schema, "schema"),)))
        except InvalidRequestError as error:
            print(f"refused {case['name']}: {error}")
            continue
        seconds.append(time.perf_counter() - began)
        for test in case["tests"]:
            kind = "valid" if test["valid"] else "invalid"
            passed = masks.allows(compiled, json.dumps(test["data"], ensure_ascii=False))
            counts.update({kind: 1, f"{kind} passed": passed})
            if passed and not test["valid"]:
                print(f"WRONG {case['name']}: {test['data']}")
        for text in masks.walks(compiled, walks):
            counts["walks"] += 1
            if not is_valid(schema, text):
                counts["invalid walks"] += 1
                print(f"WRONG {case['name']}: {text!r}")
    print(f"accepted {len(seconds)} of {len(cases)} schemas ({len(seconds) / len(cases):.1%})")
    print(f"compiling: median {statistics.median(seconds):.3f} s, longest {max(seconds):.2f} s")
    for kind in ("valid", "invalid"):
        print(f"{counts[f'{kind} passed']} of {counts[kind]} {kind} instances pass")
    print(f"{counts['invalid walks']} of {counts['walks']} random walks are invalid")
    return counts["invalid passed"] + counts["invalid walks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--walks", type=int, default=10, help="for each schema")
    args = parser.parse_args()
    tokenizer = Tokenizer(checkpoint.fetch(MODEL, weights=False))
    compiler = GrammarCompiler(backends(tokenizer, tokenizer.size))
    cases = [json.loads(line) for line in args.file.read_text().splitlines() if line.strip()]
    raise SystemExit(bool(asyncio.run(measure(cases, compiler, Masks(tokenizer), args.walks))))


if __name__ == "__main__":
    main()
