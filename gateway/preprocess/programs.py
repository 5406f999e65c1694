"""Renders a `splitserve.lang` program's prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from splitserve.common import transcript
from splitserve.common.transcript import Turn, Turns
from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.chat.control_tokens import unmarked
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.images import ImageSource
from splitserve.request import shared_length

_MESSAGE_OVERHEAD_CHARACTERS = 100  # about what a chat template adds around a message
# This stands in for an unfinished message's content, to find where the template puts it.
_CONTENT_PLACEHOLDER = "@SPLITSERVE0OPEN0END@"
_MAX_ROLELESS_TURNS = 256  # Each takes a rendering of its own.
_MEMORY_PER_CHARACTER = 12  # The text is copied twice while a turn is put into it.

_Render: TypeAlias = Callable[[Conversation], str]


@dataclass(frozen=True, kw_only=True)
class ProgramPrompt:
    """The prompt of one call that a program makes."""

    turns: Turns
    known_token_ids: Sequence[int] = ()  # the tokens of the program's previous call
    choice: str | None = None  # text that follows the turns, and whose tokens are to be scored
    unconditional: bool = False  # Score the choice's tokens alone, without the turns before them.
    images: Sequence[ImageSource] = ()  # those whose marks may be in the turns

    @cached_property
    def has_roles(self) -> bool:
        """Return whether any turn goes through the chat template."""
        return any(turn.role for turn in self.turns)

    @property
    def estimated_characters(self) -> int:
        """Estimate the length of the rendered text."""
        in_turns = sum(_MESSAGE_OVERHEAD_CHARACTERS + len(turn.text) for turn in self.turns)
        return in_turns + len(self.choice or "")


class ProgramRenderer:
    """Renders the prompts of one request, and repeats little of the work for their common turns."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._previous_turns: Turns = ()
        # The length and the hash of the text of the previous prompt's first turns, by their number.
        self._openings: dict[int, tuple[int, int]] = {}

    def render(self, prompt: ProgramPrompt) -> str:
        """Return the text for a program's turns, with the last left open to be continued.

        A turn without a role is plain text, which is inserted between the rendered messages. To
        find its place, the messages before it are rendered alone. The request is refused unless
        that text is a prefix of the whole.
        """
        turns = prompt.turns
        roleless = [index for index, turn in enumerate(turns[:-1]) if turn.text and not turn.role]
        if len(roleless) > _MAX_ROLELESS_TURNS:
            raise invalid("turns", f"more than {_MAX_ROLELESS_TURNS} have text outside the roles")
        num_shared = shared_length(self._previous_turns, turns)
        self._previous_turns = turns
        self._openings = {n: opening for n, opening in self._openings.items() if n <= num_shared}

        render = partial(self._template.render, marks={image.mark for image in prompt.images})
        num_bytes = _MEMORY_PER_CHARACTER * prompt.estimated_characters
        with holding(num_bytes, "its turns"):
            text = _render_up_to_last_turn(turns, self._template, render)
            for index in reversed(roleless):
                checkpoint()
                length, text_hash = self._opening(turns, index, render)
                before = text[:length]
                if hash(before) != text_hash:
                    reason = "the model's chat template has no place for text between roles"
                    raise invalid("turns", reason)
                text = before + self.text_of(prompt, turns[index]) + text[length:]
            return text + self.text_of(prompt, turns[-1])

    def text_of(self, prompt: ProgramPrompt, turn: Turn) -> str:
        """Return a turn's text, for a place where it does not go through the template.

        Outside the roles it is like a plain prompt, so its control tokens are marked as real.
        """
        text = unmarked(turn.text)
        if turn.role or not prompt.has_roles:
            return text
        return self._template.control_tokens.mark(text)

    def _opening(self, turns: Turns, num_turns: int, render: _Render) -> tuple[int, int]:
        if num_turns not in self._openings:
            text = _render_messages(transcript.messages(turns[:num_turns]), render)
            self._openings[num_turns] = len(text), hash(text)
        return self._openings[num_turns]


def _render_up_to_last_turn(turns: Turns, template: ChatTemplate, render: _Render) -> str:
    """Render the finished messages, and whatever the template writes to open the last turn."""
    messages = transcript.messages(turns[:-1])
    role = turns[-1].role
    if not role:
        return _render_messages(messages, render)
    if role == "assistant" and messages:
        opening = template.control_tokens.mark(template.chat_format.reasoning.answer_opening)
        return _render_messages(messages, render, add_generation_prompt=True) + opening
    open_message = {"role": role, "content": _CONTENT_PLACEHOLDER}
    text = _render_messages([*messages, open_message], render)
    before, placeholder, _ = text.rpartition(_CONTENT_PLACEHOLDER)
    if not placeholder:
        raise invalid("turns", f"the model's chat template drops a final {role} message")
    return before


def _render_messages(
    messages: list[dict[str, str]], render: _Render, *, add_generation_prompt: bool = False
) -> str:
    if not messages:
        return ""
    checkpoint()
    fields = {"messages": messages, "add_generation_prompt": add_generation_prompt}
    return render(parse(Conversation, fields))
