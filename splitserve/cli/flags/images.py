"""The flags for a model that sees."""

import argparse
import re

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import ServerCommand
from splitserve.cli.flags.values import COUNT, COUNT_OR_ZERO, json_object, number
from splitserve.config import GatewayConfig, WorkerConfig

_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:[1-9][0-9]{0,4})?")


def add_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add the group "Images"."""
    group = parser.add_argument_group("Images", "These matter if the model has a vision tower.")
    group.add_argument(
        "--language-only",
        action="store_true",
        help=explain(
            "Leave the vision tower out, which saves its memory, and refuse images.", default="off"
        ),
    )
    if command.runs_gateway:
        _add_gateway_flags(group)
    if command.runs_workers:
        group.add_argument(
            "--encoder-cache-size",
            type=number(float, 0, 1000),
            metavar="GB",
            help=explain(
                "Keep this much of the vision tower's outputs on each worker, so that a new"
                " question on an image does not encode it again.",
                default=WorkerConfig.encoder_cache_size,
            ),
        )


def _add_gateway_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--allowed-media-domains",
        type=_host,
        nargs="+",
        action="extend",
        metavar="HOST",
        help=explain(
            "Fetch images from these hosts, if a request gives their URLs. A host is at the usual"
            " port of HTTP or HTTPS, unless it is HOST:PORT.",
            default="none, so that only data: URLs are read",
        ),
    )
    group.add_argument(
        "--max-images",
        type=COUNT_OR_ZERO,
        metavar="N",
        help=explain("Refuse a prompt with more images.", default=GatewayConfig.max_images),
    )
    group.add_argument(
        "--max-image-pixels",
        type=COUNT,
        metavar="N",
        help=explain(
            "Refuse a file with more pixels, before decoding it.",
            default=GatewayConfig.max_image_pixels,
        ),
    )
    group.add_argument(
        "--mm-processor-kwargs",
        type=json_object,
        metavar="JSON",
        help=explain(
            "Replace settings of the model's image processor, as in"
            """ '{"max_pixels": 1048576}'. They decide how many tokens an image has.""",
            default="those in preprocessor_config.json",
        ),
    )


def _host(text: str) -> str:
    if not _HOST.fullmatch(text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST or HOST:PORT")
    return text.lower()
