"""What a flag's value may be."""

import argparse
import math
from collections.abc import Callable

from splitserve.rpc import network


def number(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} {bounds}")

    return convert


def address(text: str) -> str:
    try:
        network.parse_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


COUNT, PORT, SECONDS = number(int, 1), number(int, 0, 65535), number(float, 1, 86400)
