"""How each family of models writes its tool calls."""

import json
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `marker + start + call + separator + call + ... + end`."""

    marker: str  # Without one, calls can only be the whole reply.
    start: str
    before_arguments: str  # with %s for the name
    after_arguments: str
    separator: str
    end: str = ""

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        written = (
            self.before_arguments % name
            + (own if isinstance(own, str) else json.dumps(own, ensure_ascii=False))
            + self.after_arguments
            for name, own in calls
        )
        return self.marker + self.start + self.separator.join(written) + self.end


_OBJECT = '{"name": "%s", "arguments": '
HERMES = ToolFormat("<tool_call>", "\n", _OBJECT, "}\n</tool_call>", "\n<tool_call>\n")
LLAMA3 = ToolFormat("", "", '{"name": "%s", "parameters": ', "}", "; ")
MISTRAL = ToolFormat("[TOOL_CALLS]", "[", _OBJECT, "}", ", ", "]")
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", "", "%s[ARGS]", "", "[TOOL_CALLS]")


def detect(template: str) -> ToolFormat | None:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        # Some models put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if "<|python_tag|>" in template or ("ipython" in template and '"parameters' in template):
        return LLAMA3
    return None
