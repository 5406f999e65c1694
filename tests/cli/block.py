"""Reads the block that `splitserve serve` prints once it is ready."""

import re

BLOCK = re.compile(
    r"\n(?P<rows>(?:  \S.*\n)+)\n"
    r"splitserve is ready: HTTP on (?P<url>\S+), gRPC on (?P<grpc_address>\S+)\. Try:\n\n"
    r"(?P<curl>curl .*)\n\n"
)


def block_rows(output):
    """Map each label to its value. The output must hold exactly one block, in one piece."""
    (block,) = BLOCK.finditer(output)
    return dict(re.split(r"  +", row.strip(), maxsplit=1) for row in block["rows"].splitlines())
