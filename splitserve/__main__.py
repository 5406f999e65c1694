"""Runs the command line as `python -m splitserve`."""

from splitserve.cli.main import main

main()
