"""The flags that say how many workers `serve` starts, or where a gateway finds its workers."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.values import COUNT, COUNT_OR_ZERO, address

_DEFAULT_COUNT = 1


def add_count_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Workers" of `serve`."""
    group = parser.add_argument_group(
        "Workers", "Each worker loads its own copy of the model, and has its own KV cache."
    )
    group.add_argument(
        "--prefill",
        type=COUNT_OR_ZERO,
        metavar="N",
        help=explain(
            "Start this many prefill workers, which compute prompts. With 0 the server is"
            " colocated: the decode workers compute prompts too, which takes less memory, but a"
            " long prompt then slows the replies in progress.",
            default="1, or 0 if the workers would share a GPU that cannot hold the model twice",
        ),
    )
    group.add_argument(
        "--decode",
        type=COUNT,
        default=_DEFAULT_COUNT,
        metavar="N",
        help=explain(
            "Start this many decode workers, which generate replies.", default=_DEFAULT_COUNT
        ),
    )
    group.add_argument(
        "--dp-size",
        "--dp",
        "--data-parallel-size",
        type=COUNT,
        default=_DEFAULT_COUNT,
        metavar="N",
        help=explain(
            "Multiply the numbers of both prefill and decode workers by this (data parallelism).",
            default=_DEFAULT_COUNT,
        ),
    )


def add_address_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Workers" of `gateway`."""
    group = parser.add_argument_group(
        "Workers",
        "A host name stands for all its addresses. It is looked up again every few seconds, so"
        " workers may come and go.",
    )
    group.add_argument(
        "--workers",
        nargs="+",
        action="extend",
        default=[],
        type=address,
        metavar="HOST:PORT",
        help=explain(
            "Use the workers at these addresses, each in whichever role it has.", default="none"
        ),
    )
    group.add_argument(
        "--decode-workers",
        nargs="+",
        action="extend",
        default=[],
        type=address,
        metavar="HOST:PORT",
        help=explain(
            "Have the workers at these addresses, which start as decode workers, generate replies.",
            default="none, and then --workers is required",
        ),
    )
    group.add_argument(
        "--prefill-workers",
        nargs="+",
        action="extend",
        default=[],
        type=address,
        metavar="HOST:PORT",
        help=explain(
            "Have the prefill workers at these addresses compute prompts.",
            default="none, so the decode workers compute prompts too",
        ),
    )
    group.add_argument(
        "--wait-for-workers",
        action="store_true",
        help=explain(
            "Keep the gateway's HTTP and gRPC ports closed until every listed name has a worker"
            " that is ready.",
            default="off",
        ),
    )
