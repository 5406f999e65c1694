"""Turns a prompt and its options into the requests that workers run.

This is slow enough to belong in `budget.run_in_thread`. It charges for all that it builds.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from splitserve.common import page_hash
from splitserve.errors import InvalidRequestError
from splitserve.gateway.budget import charge, checkpoint, holding
from splitserve.gateway.chat.control_tokens import unmarked
from splitserve.gateway.chat.grammar import SharedGrammars, needs_grammar
from splitserve.gateway.chat.output_parser import ReplyShape
from splitserve.gateway.chat.reasoning_format import Thinking
from splitserve.gateway.chat.syntax.schemas import argument_types
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.preprocess.defaults import SamplingDefaults
from splitserve.gateway.preprocess.image_tokens import Images, spans_after
from splitserve.gateway.preprocess.output_limits import limits_on_output
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.preprocess.prompts import (
    ContextLengthError,
    Prompt,
    PromptReader,
    check_token_ids,
    field_of,
    is_chat,
    load_encoders,
)
from splitserve.gateway.preprocess.tokenizing import decoder
from splitserve.gateway.preprocess.tokenizing.encoder import BYTES_PER_TOKEN
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.request import GrammarBackend, ImageSpan, Request, Scoring, shared_length

__all__ = ["Preprocessor", "Prompt", "PromptInput", "TokenizedPrompt"]

# These limits are on all of a request's prompts together.
_MAX_LOGIT_BIASES = 1 << 17
_MAX_ECHOED_ENTRIES = 1 << 22
_MAX_PROMPT_TOKENS = 1 << 25


class PromptInput(NamedTuple):
    """One prompt with its options, as any API hands it to the pipeline."""

    prompt: Prompt
    options: Options
    echo_from: int = 0  # the index of the first token to echo
    adapter: str = ""  # the digest of the LoRA adapter that `options.model` names
    cache_owner: str = ""  # the tenant, if it shares pages with no other


@dataclass(frozen=True, kw_only=True)
class TokenizedPrompt:
    """A prompt that is ready to run, with what `postprocess` needs to read its output."""

    requests: list[Request]  # one for each choice
    options: Options
    shape: ReplyShape
    echo_text: str | None  # None unless the prompt is to be echoed
    echo_from: int  # the index of the first token to echo
    token_bytes: Callable[[int], bytes]  # gives what a token adds to the reply's text
    drops_leading_space: bool  # A space before the reply's first word is no part of its text.
    is_structured: bool  # The output must match a grammar, which a stop string would cut short.


class Preprocessor:
    """Renders, tokenizes and checks prompts for one model."""

    def __init__(
        self,
        *,
        vocab_size: int,
        tokenizer: Tokenizer | IdsOnly,
        template: ChatTemplate,
        defaults: SamplingDefaults,
        grammar_backend: GrammarBackend,
    ) -> None:
        self.vocab_size = vocab_size
        self.tokenizer = tokenizer
        self.template = template
        self.defaults = defaults
        self._grammar_backend = grammar_backend
        self._encoders = load_encoders(tokenizer, template)
        stop_tokens = tokenizer.added_token_ids(template.chat_format.tools.stop_tokens)
        self._turn_end_tokens = frozenset(token for token in stop_tokens if token < vocab_size)

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, images: Images | None = None
    ) -> list[int]:
        """Return a prompt's token ids. `add_special_tokens` applies only to plain text."""
        reader = self._reader(images=images)
        text = reader.render(prompt)
        with _holding_text(prompt, text):
            adds_tokens = add_special_tokens and not is_chat(prompt)
            token_ids = reader.encode(prompt, text, add_special_tokens=adds_tokens)
        charge(BYTES_PER_TOKEN * len(token_ids), "its tokens")
        return token_ids

    def detokenize(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        """Return the text of these tokens."""
        check_token_ids(token_ids, self.vocab_size, "tokens")
        return decoder.decode(self.tokenizer, token_ids, skip_special_tokens=skip_special_tokens)

    def render(self, prompt: Prompt) -> str:
        """Return the text that the model sees, or "" for a prompt of token ids."""
        return _kept_text(prompt, self._reader().render(prompt))

    def preprocess_all(
        self, inputs: Sequence[PromptInput], max_length: int, images: Images | None = None
    ) -> list[TokenizedPrompt]:
        """Preprocess a request's prompts, and refuse it if they are too large together.

        `max_length` is the limit on the tokens of a prompt and its completion together.
        """
        num_biases = sum(item.options.n * len(item.options.logit_bias) for item in inputs)
        if num_biases > _MAX_LOGIT_BIASES:
            reason = f"its entries times the choices are more than {_MAX_LOGIT_BIASES}"
            raise invalid("logit_bias", reason)
        is_fork = len(inputs) > 1 and isinstance(inputs[0].prompt, ProgramPrompt)
        reader = self._reader(max_length, shares_work=is_fork, images=images)
        grammars = SharedGrammars(self._grammar_backend)
        prompts = []
        num_tokens = 0
        num_echoed = 0
        for prompt_input in inputs:
            checkpoint()
            text = reader.render(prompt_input.prompt)
            with _holding_text(prompt_input.prompt, text):
                prompt = self._preprocess(prompt_input, text, reader=reader, grammars=grammars)
            prompts.append(prompt)
            num_tokens += len(prompt.requests[0].prompt)
            num_echoed += _num_echoed_entries(prompt)
            if num_tokens > _MAX_PROMPT_TOKENS:
                raise invalid("prompt", f"the prompts have more than {_MAX_PROMPT_TOKENS} tokens")
            if num_echoed > _MAX_ECHOED_ENTRIES:
                reason = f"the reply would have more than {_MAX_ECHOED_ENTRIES} tokens and logprobs"
                raise invalid("echo", reason)
        return prompts

    def _reader(
        self,
        max_length: int = sys.maxsize,
        *,
        shares_work: bool = False,
        images: Images | None = None,
    ) -> PromptReader:
        return PromptReader(
            self._encoders,
            self.template,
            vocab_size=self.vocab_size,
            max_length=max_length,
            shares_work=shares_work,
            images=images,
        )

    def _preprocess(
        self,
        prompt_input: PromptInput,
        text: str,
        *,
        reader: PromptReader,
        grammars: SharedGrammars,
    ) -> TokenizedPrompt:
        """Tokenize and check a prompt, which was rendered as `text`, and make its requests."""
        prompt = prompt_input.prompt
        options = prompt_input.options
        chat = prompt if isinstance(prompt, Conversation) else None
        if options.truncate_prompt_tokens is None:
            token_ids, spans, echo_from = _tokens_to_run(prompt_input, text, reader)
        else:
            unlimited = self._reader(images=reader.images)
            whole, spans, echo_from = _tokens_to_run(prompt_input, text, unlimited)
            token_ids = whole[-_num_kept_tokens(options, reader.max_length) :]
            spans = spans_after(spans, len(whole) - len(token_ids))
        max_tokens = _resolve_max_tokens(prompt_input, len(token_ids), reader.max_length)

        shape = self._reply_shape(chat, unmarked(text), options) if chat else ReplyShape()
        grammar = grammars.get(options, chat, shape) if needs_grammar(options, chat) else None
        # A worker always samples a token. If max_tokens is 0, `postprocess` drops it.
        choices = self.defaults.resolve(
            options,
            max(1, max_tokens),
            constrained=grammar is not None,
            turn_end_tokens=self._turn_end_tokens if is_chat(prompt) else frozenset(),
        )
        if limits := limits_on_output(options, chat, shape, self.tokenizer, self.vocab_size):
            choices = [replace(params, **limits) for params in choices]
        namespace = page_hash.namespace(
            options.cache_salt, prompt_input.adapter, prompt_input.cache_owner
        )
        requests = [
            Request(
                prompt=token_ids,
                namespace=namespace,
                params=params,
                grammar=grammar,
                adapter=prompt_input.adapter,
                images=spans,
            )
            for params in choices
        ]
        if scoring := _prompt_scoring(token_ids, echo_from, options):
            requests[0] = replace(requests[0], scoring=scoring)

        echo_text = None
        is_whole_text = isinstance(prompt, str | Conversation) and not echo_from
        if options.echo and (options.truncate_prompt_tokens or not is_whole_text):
            echoed = token_ids[echo_from:]
            echo_text = decoder.decode(self.tokenizer, echoed, skip_special_tokens=False)
        elif options.echo:
            echo_text = _kept_text(prompt, text)
        elif options.wants_prompt_tokens:
            echo_text = ""
        if options.skip_special_tokens:
            token_bytes = self.tokenizer.token_bytes
        else:
            token_bytes = self.tokenizer.spelling
        return TokenizedPrompt(
            requests=requests,
            options=options,
            shape=shape,
            echo_text=echo_text,
            echo_from=echo_from,
            token_bytes=token_bytes,
            drops_leading_space=self.tokenizer.drops_leading_space and _begins_text(chat, options),
            is_structured=bool(options.constraint_fields) or shape.only_calls,
        )

    def _reply_shape(self, chat: Conversation, text: str, options: Options) -> ReplyShape:
        is_constrained = bool(options.constraint_fields) or chat.must_call
        if not chat.separate_reasoning and chat.callable_tools and is_constrained:
            raise invalid("separate_reasoning", "must be true if calls are required or constrained")
        return ReplyShape(
            separates_thoughts=chat.separate_reasoning,
            chat_format=self.template.chat_format,
            thinking=self._thinking(chat, text, options),
            tools={
                tool.name: argument_types(tool.parameters) for tool in chat.callable_tools.values()
            },
            several_calls=chat.may_call_several,
            is_constrained=bool(options.constraint_fields),
            only_calls=chat.must_call,
        )

    def _thinking(self, chat: Conversation, text: str, options: Options) -> Thinking:
        """Return whether the reply to the rendered prompt `text` starts with reasoning."""
        chat_format = self.template.chat_format
        continued = chat.messages[-1].content if chat.continue_final_message else ""
        thinking = chat_format.reasoning.thinking_after(text, continued)
        if thinking == "maybe" and needs_grammar(options, chat):
            # The grammar must not let a model open a thought that it never learned to close.
            return "maybe" if chat_format.has_own_reasoning else "no"
        return thinking


def _begins_text(chat: Conversation | None, options: Options) -> bool:
    """Return whether a reply is a text of its own, and one that no constraint spells out."""
    if chat is None or options.constraint_fields or options.echo:
        return False
    return not chat.continue_final_message


def _holding_text(prompt: Prompt, text: str) -> AbstractContextManager[None]:
    """Hold the memory of a rendered text and of a copy. A plain prompt's is charged already."""
    return holding(0 if text is prompt else 2 * sys.getsizeof(text), "its rendered text")


def _kept_text(prompt: Prompt, text: str) -> str:
    """Return a rendered text as the caller may see it, and charge for it."""
    if text is not prompt:
        charge(sys.getsizeof(text), "its rendered text")
    return unmarked(text)


def _tokens_to_run(
    prompt_input: PromptInput, text: str, reader: PromptReader
) -> tuple[tuple[int, ...], tuple[ImageSpan, ...], int]:
    """Return the token ids that the model runs on, their images, and the first index to echo."""
    prompt = prompt_input.prompt
    if not isinstance(prompt, ProgramPrompt) or prompt.choice is None:
        token_ids, spans = reader.encode_with_spans(
            prompt, text, add_special_tokens=prompt_input.options.add_special_tokens
        )
        echo_from = min(prompt_input.echo_from, len(token_ids))
    else:
        token_ids, spans = reader.encode_with_spans(prompt, text + reader.render_choice(prompt))
        # A choice may merge with the token before it, as "yes" does with a space. The merged token
        # then counts as part of the choice.
        with holding(2 * BYTES_PER_TOKEN * len(token_ids), "its tokens"):
            echo_from = shared_length(reader.encode(prompt, text), token_ids)
        if echo_from == len(token_ids):
            raise invalid("choice", f"{prompt.choice[:100]!r:.100} adds no token to the text")
        if prompt.unconditional:
            del token_ids[:echo_from]
            spans = spans_after(spans, echo_from)
            echo_from = 0
    if len(token_ids) > reader.max_length:
        raise ContextLengthError(f"{len(token_ids)} tokens", reader.max_length, field_of(prompt))
    charge(BYTES_PER_TOKEN * len(token_ids), "its tokens")
    return tuple(token_ids), spans, echo_from


def _num_kept_tokens(options: Options, max_length: int) -> int:
    """Return how many of a prompt's last tokens `truncate_prompt_tokens` keeps."""
    if options.truncate_prompt_tokens == -1:
        return max(1, max_length - (options.max_tokens or 1))
    if not options.truncate_prompt_tokens:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or else -1")
    return options.truncate_prompt_tokens


def _resolve_max_tokens(prompt_input: PromptInput, num_prompt_tokens: int, max_length: int) -> int:
    """Return the caller's `max_tokens`, or else the room that the prompt leaves in `max_length`.

    Refuse an empty prompt, and a request that would be longer than `max_length`.
    """
    max_tokens = prompt_input.options.max_tokens
    field = field_of(prompt_input.prompt)
    if not num_prompt_tokens:
        raise InvalidRequestError("the prompt is empty", field)
    min_output_tokens = 0 if max_tokens == 0 else 1
    if num_prompt_tokens + min_output_tokens > max_length:
        raise ContextLengthError(f"{num_prompt_tokens} tokens", max_length, field)
    if max_tokens is None:
        return max_length - num_prompt_tokens
    if prompt_input.options.clamps_max_tokens:
        return min(max_tokens, max_length - num_prompt_tokens)
    if num_prompt_tokens + max_tokens > max_length:
        size = f"{num_prompt_tokens} tokens and max_tokens is {max_tokens}"
        raise ContextLengthError(size, max_length, "max_tokens")
    return max_tokens


def _prompt_scoring(token_ids: tuple[int, ...], echo_from: int, options: Options) -> Scoring | None:
    """Return the request for the logprobs of the echoed tokens, if any are wanted."""
    first_scored = max(1, echo_from)  # No logits come before a prompt's first token.
    if not options.wants_prompt_logprobs or first_scored >= len(token_ids):
        return None
    charge(BYTES_PER_TOKEN * (len(token_ids) - first_scored), "the tokens to be scored")
    return Scoring(
        start=first_scored - 1,
        targets=token_ids[first_scored:],
        top_logprobs=options.prompt_top_logprobs,
    )


def _num_echoed_entries(prompt: TokenizedPrompt) -> int:
    """Count the tokens and top logprobs that a prompt's echoes add to the reply."""
    options = prompt.options
    if not options.wants_prompt_tokens:
        return 0
    num_tokens = len(prompt.requests[0].prompt) - prompt.echo_from
    return options.n * num_tokens * (1 + options.prompt_top_logprobs)
