"""A program's turns to the model's text, and to tokens that agree with its earlier calls."""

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

_OPEN_END = "@SPLITSERVE0OPEN0END@"
_MAX_LOOSE_TEXTS = 256  # Each takes a rendering of its own.


@dataclass(frozen=True)
class ProgramPrompt:
    turns: Turns
    known: Sequence[int] = ()  # the tokens of the program's previous call
    choice: str | None = None  # text that follows, and whose tokens are to be scored
    unconditional: bool = False  # run those tokens alone

    @property
    def has_roles(self) -> bool:
        return any(turn.role for turn in self.turns)

    def __len__(self) -> int:
        return sum(100 + len(turn.text) for turn in self.turns) + len(self.choice or "")


def render(turns: Turns, template: ChatTemplate) -> str:
    """Text outside the roles goes between the messages, where the template lets us see the seam."""

    def apply(messages: list[dict[str, str]], *, reply: bool = False) -> str:
        fields = {"messages": messages, "add_generation_prompt": reply}
        return template.render(parse(Conversation, fields)) if messages else ""

    *closed, last = turns
    messages = transcript.messages(tuple(closed))
    if last.role == "assistant" and messages:
        text = apply(messages, reply=True)
    elif last.role:
        text, found, _ = apply([*messages, {"role": last.role, "content": _OPEN_END}]).rpartition(
            _OPEN_END
        )
        if not found:
            raise invalid("turns", f"the model's chat template drops a final {last.role} message")
    else:
        text = apply(messages)
    loose = [index for index, turn in enumerate(closed) if turn.text and not turn.role]
    if len(loose) > _MAX_LOOSE_TEXTS:
        raise invalid("turns", f"more than {_MAX_LOOSE_TEXTS} have text outside the roles")
    for index in reversed(loose):
        before = apply(transcript.messages(turns[:index]))
        if not text.startswith(before):
            raise invalid("turns", "the model's chat template has no place for text between roles")
        text = before + turns[index].text + text[len(before) :]
    return text + last.text


def keep_known(
    known: Sequence[int], tokens: list[int], tokenizer: Tokenizer | IdsOnly
) -> list[int]:
    """The same bytes as `tokens`, beginning with as many of `known` as spell them.

    A model may write a text in other tokens than a tokenizer would. Tokenizing it anew would miss
    the cache from there on, and show the model a text that it did not write.
    """
    same = shared_length(list(known), tokens)
    if same == len(known) or isinstance(tokenizer, IdsOnly):
        return tokens
    spelled = list(map(tokenizer.spelling, tokens[same:]))
    data, ends = b"".join(spelled), [0, *accumulate(map(len, spelled))]
    reached = [0]
    for piece in map(tokenizer.spelling, known[same:]):
        if not piece or not data.startswith(piece, reached[-1]):
            break
        reached.append(reached[-1] + len(piece))
    seams = [index for index, end in enumerate(ends) if _begins_character(data, end)]
    for count in reversed(range(1, len(reached))):
        seam = seams[bisect_left(seams, reached[count], key=ends.__getitem__)]
        cut = data[reached[count] : ends[seam]]  # what is left of the tokens that straddle it
        in_special = cut and not tokenizer.token_bytes(tokens[same + seam - 1])
        if _begins_character(data, reached[count]) and not in_special:
            rest = tokenizer.encode_fragment(cut.decode()) if cut else []
            return [*known[: same + count], *rest, *tokens[same + seam :]]
    return tokens


def _begins_character(data: bytes, at: int) -> bool:
    return at == len(data) or data[at] & 0xC0 != 0x80
