"""Renders each kind of prompt as text, and gives its token ids."""

import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from splitserve.common.transcript import Turn
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.gateway.budget import checkpoint
from splitserve.gateway.chat.control_tokens import unmarked, unmarked_length
from splitserve.gateway.chat.jinja import MAX_PROMPT_CHARACTERS
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.preprocess.image_tokens import Images, with_marks, with_markup
from splitserve.gateway.preprocess.known_tokens import keep_known
from splitserve.gateway.preprocess.programs import ProgramPrompt, ProgramRenderer
from splitserve.gateway.preprocess.tokenizing.encoder import Encoder, PieceCache, shared_ids
from splitserve.gateway.preprocess.tokenizing.escaping import EscapingEncoder
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.images import ImageSource, images_in
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.request import ImageSpan

Prompt: TypeAlias = "str | Conversation | ProgramPrompt | list[int] | array[int]"

_BATCH_TOKENS = 1 << 16
_MAX_IMAGE_TOKENS = 1 << 21  # where the context is no limit, as in counting tokens


class Encoders(NamedTuple):
    """A model's tokenizer, with its encoders for plain text and for what its template renders."""

    tokenizer: Tokenizer
    plain: Encoder
    chat: Encoder | EscapingEncoder


def load_encoders(tokenizer: Tokenizer | IdsOnly, template: ChatTemplate) -> Encoders | None:
    """Return a model's encoders, or None if it has no tokenizer."""
    if isinstance(tokenizer, IdsOnly):
        return None
    plain = Encoder(tokenizer.backend)
    if not template.control_tokens.tokens:
        return Encoders(tokenizer, plain, plain)
    escaping = EscapingEncoder(tokenizer, template.control_tokens)
    if any(escaping.encode(text) != plain.encode(unmarked(text)) for text in template.probes()):
        raise StartupError(
            "--escape-special-tokens would change the tokens of ordinary chats with this model"
        )
    return Encoders(tokenizer, plain, escaping)


class PromptReader:
    """Renders and tokenizes the prompts of one request. The caller charges for what it keeps.

    It gives up on a prompt that cannot fit in `max_length` tokens. With `shares_work`, the start
    that a prompt has in common with the one before it is not tokenized again.
    """

    def __init__(
        self,
        encoders: Encoders | None,
        template: ChatTemplate,
        *,
        vocab_size: int,
        max_length: int,
        shares_work: bool,
        images: Images | None = None,
    ) -> None:
        self.max_length = max_length
        self.images = images or {}
        self._encoders = encoders
        self._template = template
        self._vocab_size = vocab_size
        self._programs = ProgramRenderer(template)
        self._cached = PieceCache() if shares_work else None
        self._checked_known_ids: Sequence[int] = ()

    def render(self, prompt: Prompt) -> str:
        """Return a prompt's text, with any marks of control tokens, or "" for token ids."""
        if isinstance(prompt, Conversation):
            return self._template.render(prompt)
        if isinstance(prompt, ProgramPrompt):
            return self._programs.render(prompt)
        return prompt if isinstance(prompt, str) else ""

    def render_choice(self, prompt: ProgramPrompt) -> str:
        """Return the text of a program's choice, which continues its last turn."""
        return self._programs.text_of(prompt, Turn(prompt.turns[-1].role, prompt.choice or ""))

    def encode(
        self, prompt: Prompt, text: str, *, add_special_tokens: bool | None = None
    ) -> list[int]:
        """Return the token ids of a prompt that has been rendered as `text`.

        By default only plain text gets tokens such as BOS. A chat template writes them itself.
        """
        return self.encode_with_spans(prompt, text, add_special_tokens=add_special_tokens)[0]

    def encode_with_spans(
        self, prompt: Prompt, text: str, *, add_special_tokens: bool | None = None
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        """Return what `encode` does, and the places of the prompt's images."""
        if isinstance(prompt, list | array):
            check_token_ids(prompt, self._vocab_size, field_of(prompt))
            return list(map(shared_ids(self._vocab_size).__getitem__, prompt)), ()
        if add_special_tokens is None or isinstance(prompt, ProgramPrompt):
            add_special_tokens = not is_chat(prompt)
        spans: tuple[ImageSpan, ...] = ()
        if images_of(prompt):
            token_ids, spans = self._encode_with_images(prompt, text, add_special_tokens)
        else:
            fresh_ids = self._encode_text(prompt, text, add_special_tokens)
            token_ids = self._with_known_ids(prompt, fresh_ids)
        check_token_ids(token_ids, self._vocab_size, field_of(prompt))
        return token_ids, spans

    def _encode_with_images(
        self, prompt: Prompt, text: str, add_special_tokens: bool
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        images = {source.mark: self.images[source.mark] for source in images_of(prompt)}
        if isinstance(prompt, str):
            text = with_marks(text, list(images.values()))
        for mark, image in images.items():
            if mark not in text and isinstance(prompt, Conversation):
                raise invalid(image.source.path, "the model's chat template leaves this image out")
        mark_tokens = self._template.control_tokens.mark if is_chat(prompt) else str
        max_tokens = min(self.max_length, _MAX_IMAGE_TOKENS)
        marked_up = with_markup(text, images, mark_tokens, max_tokens)
        if not marked_up:
            raise ContextLengthError(f"more than {max_tokens} tokens", max_tokens, field_of(prompt))
        fresh_ids = marked_up.expand(self._encode_text(prompt, marked_up.text, add_special_tokens))
        token_ids = self._with_known_ids(prompt, fresh_ids)
        if spans := marked_up.locate(token_ids):
            return token_ids, spans
        return fresh_ids, marked_up.locate(fresh_ids) or ()

    def _with_known_ids(self, prompt: Prompt, fresh_ids: list[int]) -> list[int]:
        """Return a prompt's ids, spelt as in the previous call if it is a program's."""
        if not isinstance(prompt, ProgramPrompt):
            return fresh_ids
        known_ids = prompt.known_token_ids
        if known_ids is not self._checked_known_ids:  # All of a fork's branches have the same.
            check_token_ids(known_ids, self._vocab_size, "known_token_ids")
            self._checked_known_ids = known_ids
        assert self._encoders
        return keep_known(known_ids, fresh_ids, self._encoders.tokenizer)

    def _encode_text(self, prompt: Prompt, text: str, add_special_tokens: bool) -> list[int]:
        field = field_of(prompt)
        max_tokens = self.max_length
        if isinstance(prompt, ProgramPrompt) and (prompt.known_token_ids or prompt.unconditional):
            max_tokens = sys.maxsize  # Fewer tokens may be run than the text has.
        if not self._encoders:
            raise InvalidRequestError("this model has no tokenizer: send token ids", "prompt")
        tokenizer, plain, chat = self._encoders
        length = unmarked_length(text)
        if length > self.max_length * tokenizer.longest_token:
            raise ContextLengthError(f"{length} characters", self.max_length, field)
        if length > MAX_PROMPT_CHARACTERS:
            raise invalid(field, f"has more than {MAX_PROMPT_CHARACTERS} characters")

        encoder = chat if is_chat(prompt) else plain
        token_ids = encoder.encode(text, max_tokens=max_tokens, cached=self._cached)
        if token_ids is None:
            raise ContextLengthError(f"more than {max_tokens} tokens", self.max_length, field)
        if add_special_tokens:
            tokenizer.add_special_tokens(token_ids, text)
        return token_ids


def check_token_ids(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    """Refuse ids that the model does not have."""
    for start in range(0, len(token_ids), _BATCH_TOKENS):
        checkpoint()
        batch = token_ids[start : start + _BATCH_TOKENS]
        if min(batch) < 0 or max(batch) >= vocab_size:
            raise invalid(field, f"has a token id outside 0 to {vocab_size - 1}")


class ContextLengthError(InvalidRequestError):
    """A prompt does not fit the context. Clients know this by OpenAI's code or by its wording."""

    def __init__(self, size: str, max_length: int, field: str) -> None:
        message = (
            f"This model's maximum context length is {max_length} tokens, for a prompt and its"
            f" completion together. However, the prompt has {size}."
        )
        super().__init__(message, field, code="context_length_exceeded")
        self.size = size
        self.max_length = max_length


def is_chat(prompt: Prompt) -> bool:
    """Return whether a prompt goes through the chat template."""
    if isinstance(prompt, ProgramPrompt):
        return prompt.has_roles
    return isinstance(prompt, Conversation)


def images_of(prompt: Prompt) -> Sequence[ImageSource]:
    """Return the images that a prompt has."""
    if isinstance(prompt, Conversation | ProgramPrompt):
        return prompt.images
    return images_in(prompt) if isinstance(prompt, str) else ()


def field_of(prompt: Prompt) -> str:
    """Return the name of the request field that holds this prompt, for errors."""
    return "messages" if isinstance(prompt, Conversation) else "prompt"
