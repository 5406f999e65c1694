"""The flags for speculation and quantization, with SGLang's spellings."""

import argparse

from splitserve.cli.flags.values import number
from splitserve.errors import StartupError

HEADS = "EAGLE", "EAGLE3", "MEDUSA"
_WITH_A_MODEL = "STANDALONE", *HEADS
_MAX_STEPS = 64


def add_for_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation and quantization").add_argument
    add("--speculative-algorithm", type=str.upper, choices=("NGRAM", *_WITH_A_MODEL))
    add(
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        metavar="NAME_OR_FOLDER",
        help="the draft model of STANDALONE, or the head",
    )
    add(
        "--speculative-num-steps",
        type=number(int, 1, _MAX_STEPS),
        metavar="N",
        help="the longest draft (default: 15 for NGRAM, and otherwise 5)",
    )
    add(
        "--speculative-num-draft-tokens",
        type=number(int, 2, _MAX_STEPS + 1),
        metavar="N",
        help="the same limit, counting the token before the draft",
    )
    add("--speculative-eagle-topk", type=int, choices=(1,), help="a draft is a chain, not a tree")
    add(
        "--disable-adaptive-speculation",
        action="store_true",
        help="check every draft in full, whatever it costs",
    )
    add("--disable-jump-forward", action="store_true", help="do not draft what a grammar forces")
    add(
        "--quantization",
        choices=("int8", "int4", "fp8", "awq", "gptq"),
        help="quantize the weights as they load. A quantized checkpoint needs no flag",
    )


def drafting(args: argparse.Namespace, role: str) -> dict[str, object]:
    """Prefill drafts nothing. It runs only a head, whose states travel with the pages."""
    settings: dict[str, object] = {
        "speculative_algorithm": args.speculative_algorithm,
        "speculative_draft_model_path": args.speculative_draft_model_path,
        "speculative_num_steps": _draft_steps(args),
    }
    unused = role == "prefill" and args.speculative_algorithm not in HEADS
    return dict.fromkeys(settings) if unused else settings


def _draft_steps(args: argparse.Namespace) -> int | None:
    """The longest draft, once the flags have been found to agree."""
    algorithm, tokens = args.speculative_algorithm, args.speculative_num_draft_tokens
    if (algorithm in _WITH_A_MODEL) != bool(args.speculative_draft_model_path):
        raise StartupError(
            "--speculative-draft-model-path goes together with --speculative-algorithm"
            f" {', '.join(_WITH_A_MODEL[:-1])} or {_WITH_A_MODEL[-1]}"
        )
    limits: list[int] = [n for n in (args.speculative_num_steps, tokens and tokens - 1) if n]
    if limits and not algorithm:
        raise StartupError("a draft's length was given, but no --speculative-algorithm")
    return min(limits, default=None)
