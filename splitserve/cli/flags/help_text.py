"""How `--help` is worded and laid out."""

import argparse
import textwrap

from splitserve.config import GPU_DEFAULTS, WorkerConfig


def explain(text: str, *, default: object) -> str:
    """Return a flag's help: full sentences, and then its default, as a value or in words."""
    if isinstance(default, float):
        default = f"{default:g}"
    return f"{text} Default: {default}."


def default_by_device(field: str) -> str:
    """Say what a field of `WorkerConfig` defaults to on a CPU and on a GPU."""
    return f"{getattr(WorkerConfig, field)} on a CPU, and {GPU_DEFAULTS[field]} on a GPU"


class HelpFormatter(argparse.HelpFormatter):
    """A formatter that keeps paragraphs and indented examples, and never splits a flag's name."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = []
        for paragraph in text.split("\n\n"):
            is_example = paragraph.startswith(" ")
            if not is_example:
                paragraph = "\n".join(self._split_lines(paragraph, width - len(indent)))
            paragraphs.append(textwrap.indent(paragraph, indent))
        return "\n\n".join(paragraphs)
