"""The flags for the tiered KV cache."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.values import number
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.transfer.tiers.valkey_url import is_url, parse_url

_GIGABYTES = number(float, 0.0001, 1e6)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Tiered KV cache"."""
    group = parser.add_argument_group(
        "Tiered KV cache", "The --hicache flags need --enable-hierarchical-cache."
    )
    group.add_argument(
        "--enable-hierarchical-cache",
        action="store_true",
        help=explain(
            "Copy the KV cache to host memory and to storage, so that an evicted prefix can be"
            " loaded instead of computed again. Storage outlives a restart, and workers may share"
            " it.",
            default="off",
        ),
    )
    group.add_argument(
        "--hicache-ratio",
        type=number(float, 0.01, 1000),
        metavar="TIMES",
        help=explain(
            "Make each worker's cache in host memory this many times the size of its KV cache"
            " pool.",
            default=WorkerConfig.hicache_ratio,
        ),
    )
    group.add_argument(
        "--hicache-size",
        type=_GIGABYTES,
        metavar="GB",
        help=explain(
            "Give each worker's cache in host memory this many gigabytes.",
            default="the size that --hicache-ratio gives",
        ),
    )
    group.add_argument(
        "--hicache-storage",
        metavar="PLACE",
        help=explain(
            "Store the KV cache in this folder, or on the Valkey or Redis server at this redis://"
            " or rediss:// URL. Give none to use host memory alone. Other users can read a command"
            " line, so put a URL with a password in the variable.",
            default="the variable SPLITSERVE_HICACHE_STORAGE, or else splitserve/pages in"
            " $XDG_CACHE_HOME or ~/.cache",
        ),
    )
    group.add_argument(
        "--hicache-storage-size",
        type=_GIGABYTES,
        metavar="GB",
        help=explain(
            "Keep at most this many gigabytes in storage, for all the workers that share it"
            " together.",
            default=WorkerConfig.hicache_storage_size,
        ),
    )


def check(config: WorkerConfig) -> None:
    """Refuse tiers that could hold nothing, a malformed URL, and settings with no effect."""
    if config.enable_hierarchical_cache:
        if not config.radix_cache:
            raise StartupError(
                "--enable-hierarchical-cache does not work with --disable-radix-cache"
            )
        if config.hicache_storage and is_url(config.hicache_storage):
            parse_url(config.hicache_storage)
    elif config.overrides(
        "hicache_ratio", "hicache_size", "hicache_storage", "hicache_storage_size"
    ):
        raise StartupError("a --hicache flag needs --enable-hierarchical-cache")
