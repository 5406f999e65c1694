"""How each family of models writes its tool calls."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The fixed text around a family's tool calls.

    A reply's calls are `marker + start + call + separator + call + ... + end`, and each call is
    `before_arguments + arguments + after_arguments`.
    """

    marker: str  # Announces the calls. If it is empty, calls cannot follow text.
    start: str
    before_arguments: str  # with %s for the function's name
    after_arguments: str
    separator: str
    end: str = ""
    result: str = "<tool_response>\n{}\n</tool_response>"  # for a template with no form of its own

    def marked(self, mark: Callable[[str], str]) -> "ToolFormat":
        """Return the format with all of its fixed text passed through `mark`."""
        return ToolFormat(**{name: mark(text) for name, text in asdict(self).items()})

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Write (name, arguments) pairs as the model would. Arguments may be JSON text already."""
        texts = []
        for name, arguments in calls:
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            texts.append(self.before_arguments % name + arguments + self.after_arguments)
        return self.marker + self.start + self.separator.join(texts) + self.end


HERMES = ToolFormat(
    marker="<tool_call>",
    start="\n",
    before_arguments='{"name": "%s", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
LLAMA3 = ToolFormat(
    marker="",
    start="",
    before_arguments='{"name": "%s", "parameters": ',
    after_arguments="}",
    separator="; ",
)
MISTRAL = ToolFormat(
    marker="[TOOL_CALLS]",
    start="[",
    before_arguments='{"name": "%s", "arguments": ',
    after_arguments="}",
    separator=", ",
    end="]",
)
MISTRAL_ARGS = ToolFormat(
    marker="[TOOL_CALLS]",
    start="",
    before_arguments="%s[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
)


def detect(template: str) -> ToolFormat | None:
    """Return the tool call format that a chat template's source uses, or None if it is unknown."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        # Some models put XML, and not JSON, between the same tags.
        uses_xml = "<function=" in template or "<arg_key>" in template
        return None if uses_xml else HERMES
    if "<|python_tag|>" in template or ("ipython" in template and '"parameters' in template):
        return LLAMA3
    return None
