"""The command line's flags, with one file for each subject."""

from splitserve.cli.flags.parser import build_parser, parse

__all__ = ["build_parser", "parse"]
