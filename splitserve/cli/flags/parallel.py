"""The flags for parallelism, adapters and the tiered cache, with SGLang's spellings."""

import argparse
from typing import Any

from splitserve.cli.flags.speculation import HEADS
from splitserve.cli.flags.values import COUNT, address, number
from splitserve.config import WorkerConfig
from splitserve.errors import StartupError

_SIZES = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
_GIGABYTES = number(float, 0.0001, 1e6)


def add_for_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("parallelism").add_argument
    for short, long in _SIZES.items():
        add(f"--{short}-size", f"--{short}", f"--{long}-parallel-size", type=COUNT, metavar="N")
    add("--nnodes", type=COUNT, metavar="N", help="machines that a worker's ranks are spread over")
    add("--node-rank", type=number(int, 0), metavar="N", help="which of them this is")
    add("--dist-init-addr", type=address, metavar="HOST:PORT", help="on the first of them")
    add("--rank", type=int, help=argparse.SUPPRESS)

    add = parser.add_argument_group("LoRA adapters").add_argument
    add("--enable-lora", action="store_true", help="implied by --lora-paths")
    add("--lora-paths", nargs="+", action="extend", type=_named, metavar="[NAME=]PATH")
    for name, summary in {
        "max_lora_rank": "the largest rank that an adapter may have",
        "max_loras_per_batch": "adapters that run at once",
        "max_loaded_loras": "adapters in host memory",
    }.items():
        shown = f"{summary} (default: {getattr(WorkerConfig, name)})"
        add(f"--{name.replace('_', '-')}", type=COUNT, metavar="N", help=shown)

    add = parser.add_argument_group("the tiered cache").add_argument
    add("--enable-hierarchical-cache", action="store_true")
    add(
        "--hicache-ratio",
        type=number(float, 0.01, 1000),
        metavar="TIMES",
        help=f"host memory for pages, in pools (default: {WorkerConfig.hicache_ratio:g})",
    )
    add("--hicache-size", type=_GIGABYTES, metavar="GB", help="instead of --hicache-ratio")
    add(
        "--hicache-storage",
        metavar="PLACE",
        help="a folder, a redis:// or rediss:// URL, or none (default: a folder in ~/.cache)."
        " A URL with a password is better in SPLITSERVE_HICACHE_STORAGE",
    )
    add(
        "--hicache-storage-size",
        type=_GIGABYTES,
        metavar="GB",
        help=f"for all who share it (default: {WorkerConfig.hicache_storage_size:g})",
    )


def add_for_serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("parallelism by role").add_argument
    add("--dp-size", "--dp", "--data-parallel-size", type=COUNT, default=1, metavar="N",
        help="this many times the workers of each role")  # fmt: skip
    for role in ("prefill", "decode"):
        for size in _SIZES:
            add(f"--{role}-{size}-size", type=COUNT, metavar="N", help=f"default: --{size}-size")


def sizes(args: argparse.Namespace, role: str) -> dict[str, Any]:
    """Experts are shared out among a stage's ranks, so alone their size sets that number too."""
    tp, pp, ep = (
        getattr(args, f"{role}_{size}_size", None) or getattr(args, f"{size}_size")
        for size in _SIZES
    )
    return {"tp_size": tp or ep, "pp_size": pp, "ep_size": ep}


def check(config: WorkerConfig) -> None:
    def changed(word: str) -> bool:
        own = (name for name in vars(config) if word in name)
        return any(getattr(config, name) != getattr(WorkerConfig, name) for name in own)

    names = [each.split("=")[0] for each in config.lora_paths]
    algorithm = config.speculative_algorithm
    problems = {
        "--ep-size must divide --tp-size": config.tp_size % config.ep_size,
        "--nnodes must divide --tp-size times --pp-size": config.ranks % config.nnodes,
        "--node-rank must be less than --nnodes": config.node_rank >= config.nnodes,
        "--nnodes needs --dist-init-addr": config.nnodes > 1 and not config.dist_init_addr,
        "--speculative-algorithm does not work with --pp-size": algorithm and config.pp_size > 1,
        f"--speculative-algorithm {algorithm} does not work with --tp-size": (
            algorithm in HEADS and config.tp_size > 1
        ),
        "--lora-paths has a name twice": len(set(names)) < len(names),
        "--enable-hierarchical-cache does not work with --disable-radix-cache": (
            config.enable_hierarchical_cache and not config.radix_cache
        ),
        "a --hicache flag needs --enable-hierarchical-cache": (
            changed("hicache") and not config.enable_hierarchical_cache
        ),
        "a limit on adapters needs --enable-lora": changed("lora") and not config.serves_adapters,
    }
    for problem, present in problems.items():
        if present:
            raise StartupError(problem)


def _named(given: str) -> str:
    name, named, path = given.partition("=")
    if not name or (named and not path) or name == "default":
        raise argparse.ArgumentTypeError(f"{given!r} must be NAME=PATH, and the name not default")
    return given if named else f"{given}={given}"
