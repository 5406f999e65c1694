"""Fuzz targets for the parsers that we wrote. Run one with `python -m tests.fuzz TARGET`.

Each target is a module that needs no atheris. Its `check` takes bytes, and raises if the parser
mishandles what they stand for. `SEEDS` are inputs to start from, and `WORDS` are worth inserting.

- `replies` is the parser of reasoning and tool calls.
- `records` is the format of a stored page, and `folders` is a folder of such pages.
- `batches` is the input and the results of `splitserve batch`.
"""

TARGETS = "replies", "records", "folders", "batches"
