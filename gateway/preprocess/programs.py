"""Renders a `splitserve.lang` program's prompt, and reuses the token ids of its previous call."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from splitserve.common import transcript
from splitserve.common.transcript import Turns
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.schema.base import invalid, parse
from splitserve.gateway.schema.conversation import Conversation
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.request import shared_length

MESSAGE_OVERHEAD_CHARACTERS = 100  # about what a chat template adds around a message

# This stands in for an unfinished message's content, to find where the template puts it.
_CONTENT_PLACEHOLDER = "@SPLITSERVE0OPEN0END@"
_MAX_ROLELESS_TURNS = 256  # Each takes a rendering of its own.


@dataclass(frozen=True, kw_only=True)
class ProgramPrompt:
    """The prompt of one call that a program makes."""

    turns: Turns
    known_token_ids: Sequence[int] = ()  # the tokens of the program's previous call
    choice: str | None = None  # text that follows the turns, and whose tokens are to be scored
    unconditional: bool = False  # Score the choice's tokens alone, without the turns before them.

    @property
    def has_roles(self) -> bool:
        """Return whether any turn goes through the chat template."""
        return any(turn.role for turn in self.turns)

    @property
    def estimated_characters(self) -> int:
        """Estimate the length of the rendered text."""
        in_turns = sum(MESSAGE_OVERHEAD_CHARACTERS + len(turn.text) for turn in self.turns)
        return in_turns + len(self.choice or "")


def render(turns: Turns, template: ChatTemplate) -> str:
    """Return the prompt text for a program's turns, with the last left open to be continued.

    A turn without a role is plain text, which is inserted between the rendered messages. To find
    its place, the messages before it are rendered alone. The request is refused unless that text is
    a prefix of the whole.
    """
    text = _render_up_to_last_turn(turns, template)
    roleless = [index for index, turn in enumerate(turns[:-1]) if turn.text and not turn.role]
    if len(roleless) > _MAX_ROLELESS_TURNS:
        raise invalid("turns", f"more than {_MAX_ROLELESS_TURNS} have text outside the roles")
    for index in reversed(roleless):
        before = _render_messages(transcript.messages(turns[:index]), template)
        if not text.startswith(before):
            raise invalid("turns", "the model's chat template has no place for text between roles")
        text = before + turns[index].text + text[len(before) :]
    return text + turns[-1].text


def _render_up_to_last_turn(turns: Turns, template: ChatTemplate) -> str:
    """Render the finished messages, and whatever the template writes to open the last turn."""
    messages = transcript.messages(turns[:-1])
    role = turns[-1].role
    if not role:
        return _render_messages(messages, template)
    if role == "assistant" and messages:
        return _render_messages(messages, template, add_generation_prompt=True)
    open_message = {"role": role, "content": _CONTENT_PLACEHOLDER}
    text = _render_messages([*messages, open_message], template)
    before, placeholder, _ = text.rpartition(_CONTENT_PLACEHOLDER)
    if not placeholder:
        raise invalid("turns", f"the model's chat template drops a final {role} message")
    return before


def _render_messages(
    messages: list[dict[str, str]], template: ChatTemplate, *, add_generation_prompt: bool = False
) -> str:
    if not messages:
        return ""
    fields = {"messages": messages, "add_generation_prompt": add_generation_prompt}
    return template.render(parse(Conversation, fields))


def keep_known(
    known_ids: Sequence[int], fresh_ids: list[int], tokenizer: Tokenizer | IdsOnly
) -> list[int]:
    """Return token ids that spell the same text as `fresh_ids`, but reuse `known_ids`.

    `fresh_ids` are the tokenizer's encoding of the prompt, and `known_ids` are the tokens of the
    program's previous call. The result begins with as many of the known ids as possible.

    A model may write a text in other tokens than the tokenizer would. Using the fresh tokens would
    miss the prefix cache from there on, and show the model tokens that it did not write.
    """
    num_shared = shared_length(list(known_ids), fresh_ids)
    if num_shared == len(known_ids) or isinstance(tokenizer, IdsOnly):
        return fresh_ids

    # From here on, offsets are into `data`: the bytes that follow the shared tokens.
    fresh_pieces = list(map(tokenizer.spelling, fresh_ids[num_shared:]))
    data = b"".join(fresh_pieces)
    # Entry i is where the first i fresh pieces end.
    fresh_offsets = [0, *accumulate(map(len, fresh_pieces))]
    known_offsets = _matching_offsets(known_ids[num_shared:], data, tokenizer)
    # The indices of the fresh pieces that begin at a character boundary, where they can take over.
    resume_points = [
        count for count, offset in enumerate(fresh_offsets) if _begins_character(data, offset)
    ]
    for num_known in reversed(range(1, len(known_offsets))):
        known_end = known_offsets[num_known]
        next_point = bisect_left(resume_points, known_end, key=fresh_offsets.__getitem__)
        num_replaced = resume_points[next_point]
        # What is left of the fresh tokens that straddle the end of the known ones.
        gap = data[known_end : fresh_offsets[num_replaced]]
        last_replaced = fresh_ids[num_shared + num_replaced - 1]
        splits_special_token = gap and not tokenizer.token_bytes(last_replaced)
        if _begins_character(data, known_end) and not splits_special_token:
            gap_ids = tokenizer.encode_fragment(gap.decode()) if gap else []
            kept_ids = known_ids[: num_shared + num_known]
            return [*kept_ids, *gap_ids, *fresh_ids[num_shared + num_replaced :]]
    return fresh_ids


def _matching_offsets(token_ids: Sequence[int], data: bytes, tokenizer: Tokenizer) -> list[int]:
    """Return 0, followed by the offset in `data` at which each token ends.

    The list stops at the first token that is empty or does not match the next bytes of `data`.
    """
    offsets = [0]
    for piece in map(tokenizer.spelling, token_ids):
        if not piece or not data.startswith(piece, offsets[-1]):
            break
        offsets.append(offsets[-1] + len(piece))
    return offsets


def _begins_character(data: bytes, offset: int) -> bool:
    """Return whether UTF-8 `data` can be cut at this offset without splitting a character."""
    return offset == len(data) or data[offset] & 0xC0 != 0x80
