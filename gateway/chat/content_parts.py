"""Gives a chat template a message's content as a list of parts, where it needs that.

A vision model's template writes a placeholder for each part of type "image", with whatever else
its model expects there. The image's mark follows as a text, and says which image that is.
"""

from collections.abc import Callable, Collection
from typing import Literal, TypeAlias

from splitserve.common.image_marks import IMAGE_MARK
from splitserve.gateway.chat.tool_format import Turn

# What a template takes. With "either", only a user's message with images is given as parts.
ContentForm: TypeAlias = Literal["text", "parts", "either"]

_IMAGE = {"type": "image"}


def find_form(render: Callable[[list[Turn]], str]) -> ContentForm:
    """Return the form that a template takes. `render` gives "" if the template raises an error."""
    as_text = render([{"role": "user", "content": "@USER@"}])
    as_parts = render([{"role": "user", "content": [_IMAGE, _text("@USER@")]}])
    if "@USER@" not in as_parts or "'@USER@'" in as_parts or '"@USER@"' in as_parts:
        return "text"  # It drops a list, or prints it.
    return "either" if "@USER@" in as_text else "parts"


def in_form(turns: list[Turn], form: ContentForm, marks: Collection[str]) -> list[Turn]:
    """Return turns whose content is text in a template's form. `marks` are those of images."""
    if form == "text" or (form == "either" and not marks):
        return turns
    converted = []
    for turn in turns:
        parts = _split(turn["content"] or "", marks if turn["role"] == "user" else ())
        converted.append(turn | {"content": parts} if form == "parts" or _IMAGE in parts else turn)
    return converted


def _split(content: str, marks: Collection[str]) -> list[dict[str, str]]:
    parts = []
    start = 0
    for match in IMAGE_MARK.finditer(content):
        if match[0] in marks:
            parts += [_text(content[start : match.start()]), _IMAGE, _text(match[0])]
            start = match.end()
    parts.append(_text(content[start:]))
    return [part for part in parts if part != _text("")] or [_text("")]


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
