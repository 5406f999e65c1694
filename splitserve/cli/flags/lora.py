"""The flags for LoRA adapters."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.values import COUNT
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "LoRA adapters"."""
    group = parser.add_argument_group(
        "LoRA adapters", 'A request chooses an adapter by giving its name as "model".'
    )
    group.add_argument(
        "--enable-lora",
        action="store_true",
        help=explain(
            "Reserve memory for LoRA adapters, so that POST /load_lora_adapter can add them while"
            " the server runs.",
            default="off, unless --lora-paths is given",
        ),
    )
    group.add_argument(
        "--lora-paths",
        nargs="+",
        action="extend",
        type=_named_path,
        metavar="[NAME=]PATH",
        help=explain(
            "Load these LoRA adapters at start-up. Each path is a folder in PEFT's format or a"
            " Hugging Face name. An adapter with no NAME is called by its path.",
            default="none",
        ),
    )
    group.add_argument(
        "--max-lora-rank",
        type=COUNT,
        metavar="R",
        help=explain(
            "Accept adapters whose rank (PEFT's r) is at most this. Memory and time grow with it,"
            " so give the smallest that fits your adapters.",
            default=WorkerConfig.max_lora_rank,
        ),
    )
    group.add_argument(
        "--max-loras-per-batch",
        type=COUNT,
        metavar="N",
        help=explain(
            "Let each worker run this many different adapters at once. A request for a further"
            " one waits.",
            default=WorkerConfig.max_loras_per_batch,
        ),
    )
    group.add_argument(
        "--max-loaded-loras",
        type=COUNT,
        metavar="N",
        help=explain(
            "Let each worker hold this many adapters in host memory, running or not.",
            default=WorkerConfig.max_loaded_loras,
        ),
    )


def check(config: WorkerConfig) -> None:
    """Refuse a repeated adapter name, and limits on adapters when LoRA is not enabled."""
    names = [named_path.partition("=")[0] for named_path in config.lora_paths]
    if len(set(names)) < len(names):
        raise StartupError("--lora-paths has a name twice")
    has_limit = config.overrides("max_lora_rank", "max_loras_per_batch", "max_loaded_loras")
    if has_limit and not config.serves_adapters:
        raise StartupError("a limit on adapters needs --enable-lora")


def _named_path(text: str) -> str:
    """Return an item of `--lora-paths` as NAME=PATH. A bare path is also used as the name."""
    name, separator, path = text.partition("=")
    if not name or (separator and not path) or name == "default":
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME=PATH, and the name not default")
    return text if separator else f"{text}={text}"
