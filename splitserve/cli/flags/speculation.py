"""The flags for speculative decoding."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.values import number
from splitserve.config import DEFAULT_MODEL_DRAFT_TOKENS, DEFAULT_NGRAM_DRAFT_TOKENS, WorkerConfig
from splitserve.errors import StartupError

_HEAD_ALGORITHMS = "EAGLE", "EAGLE3", "MEDUSA"
_ALGORITHMS_WITH_WEIGHTS = "STANDALONE", *_HEAD_ALGORITHMS
_MAX_DRAFT_TOKENS = 64


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Speculative decoding"."""
    group = parser.add_argument_group(
        "Speculative decoding",
        "A cheap method drafts the next few tokens, and the model checks them all in one forward"
        " pass. A drafted token is kept only if the model would have chosen it anyway.",
    )
    group.add_argument(
        "--speculative-algorithm",
        type=_algorithm,
        choices=("NGRAM", "NEXTN", *_ALGORITHMS_WITH_WEIGHTS),
        help=explain(
            "Draft tokens with this method. NGRAM copies from earlier in the request, STANDALONE"
            " runs a smaller model with the same tokenizer, NEXTN (or MTP) runs the checkpoint's"
            " own layer for multi-token prediction, and the others run a draft head that was"
            " trained for the model.",
            default="none",
        ),
    )
    group.add_argument(
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        metavar="NAME_OR_FOLDER",
        help=explain(
            "Load the smaller model or the draft head from this Hugging Face name or folder. Every"
            " --speculative-algorithm but NGRAM and NEXTN needs it, and EAGLE without it is NEXTN.",
            default="none",
        ),
    )
    group.add_argument(
        "--speculative-num-steps",
        type=number(int, 1, _MAX_DRAFT_TOKENS),
        metavar="TOKENS",
        help=explain(
            f"Draft at most this many tokens at a time, up to {_MAX_DRAFT_TOKENS}.",
            default=f"{DEFAULT_NGRAM_DRAFT_TOKENS} for NGRAM, and otherwise"
            f" {DEFAULT_MODEL_DRAFT_TOKENS}",
        ),
    )
    group.add_argument(
        "--speculative-num-draft-tokens",
        type=number(int, 2, _MAX_DRAFT_TOKENS + 1),
        metavar="TOKENS",
        help=explain(
            "Limit a draft as --speculative-num-steps does, but count the token before the draft"
            " too. If both flags are given, the shorter draft holds.",
            default="--speculative-num-steps plus 1",
        ),
    )
    group.add_argument(
        "--speculative-eagle-topk",
        type=int,
        choices=(1,),
        help=explain(
            "Draft this many alternatives for each position. Only 1 is supported, and up to 16 is"
            " taken as 1, so that SGLang's command lines work.",
            default=1,
        ),
    )
    group.add_argument(
        "--disable-adaptive-speculation",
        action="store_true",
        help=explain(
            "Check every draft in full. Without this flag, a worker checks only as many drafted"
            " tokens as it expects to save time.",
            default="off",
        ),
    )
    group.add_argument(
        "--disable-jump-forward",
        action="store_true",
        help=explain(
            "Generate the text that a schema or grammar forces, such as JSON keys, one token at a"
            " time. Without this flag it is drafted, even with no --speculative-algorithm.",
            default="off",
        ),
    )


def config_fields(args: argparse.Namespace, role: str) -> dict[str, object]:
    """Return the speculation fields of a role's `WorkerConfig`, with None for those left unset.

    A prefill worker runs a draft head such as EAGLE on the prompt, and the head's states are
    transferred with the pages. It needs any other drafter only if it becomes a decode worker, so it
    loads a draft model only under --elastic. Without one it would still give the same answers.
    """
    algorithm = args.speculative_algorithm
    if algorithm == "EAGLE" and not args.speculative_draft_model_path:
        algorithm = "NEXTN"  # This is how SGLang asks for the checkpoint's own head.
    if (algorithm in _ALGORITHMS_WITH_WEIGHTS) != bool(args.speculative_draft_model_path):
        raise StartupError(
            "--speculative-draft-model-path goes together with --speculative-algorithm"
            f" {', '.join(_ALGORITHMS_WITH_WEIGHTS[:-1])} or {_ALGORITHMS_WITH_WEIGHTS[-1]}"
        )
    fields: dict[str, object] = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": args.speculative_draft_model_path,
        "speculative_num_steps": _max_draft_tokens(args),
    }
    if role == "prefill" and algorithm not in ("NEXTN", *_HEAD_ALGORITHMS):
        is_pipeline = (getattr(args, "prefill_pp_size", None) or args.pp_size or 1) > 1
        if is_pipeline or (algorithm == "STANDALONE" and not args.elastic):
            return dict.fromkeys(fields)
    return fields


def check(config: WorkerConfig) -> None:
    """Refuse the kinds of parallelism that speculation does not work with."""
    algorithm = config.speculative_algorithm
    if algorithm and config.pp_size > 1:
        raise StartupError("--speculative-algorithm does not work with --pp-size")
    if algorithm in _HEAD_ALGORITHMS and config.tp_size > 1:
        raise StartupError(f"--speculative-algorithm {algorithm} does not work with --tp-size")


def _algorithm(text: str) -> str:
    return {"MTP": "NEXTN"}.get(text.upper(), text.upper())


def _max_draft_tokens(args: argparse.Namespace) -> int | None:
    """Return the most tokens in a draft, or None if no flag sets that.

    It is the smaller of --speculative-num-steps and one less than --speculative-num-draft-tokens.
    """
    limits: list[int] = []
    if args.speculative_num_steps:
        limits.append(args.speculative_num_steps)
    if args.speculative_num_draft_tokens:
        limits.append(args.speculative_num_draft_tokens - 1)
    if limits and not args.speculative_algorithm:
        raise StartupError("a draft's length was given, but no --speculative-algorithm")
    return min(limits, default=None)
