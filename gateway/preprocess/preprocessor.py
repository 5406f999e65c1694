"""Turns a prompt and its options into the requests that workers run.

This is slow enough to belong in a thread: see `executor`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from splitserve.common import page_hash
from splitserve.errors import InvalidRequestError
from splitserve.gateway.chat.grammar import build_grammar, needs_grammar
from splitserve.gateway.chat.output_parser import ReplyShape, Thinking
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.preprocess import programs
from splitserve.gateway.preprocess.defaults import SamplingDefaults
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.request import GrammarBackend, Request, Scoring, shared_length

Prompt: TypeAlias = str | Conversation | ProgramPrompt | list[int]

_MAX_PROMPT_CHARACTERS = 8 << 20  # Tokenizing takes over a hundred bytes of memory for each.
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


@dataclass(frozen=True, kw_only=True)
class TokenizedPrompt:
    """A prompt that is ready to run, with what `postprocess` needs to read its output."""

    requests: list[Request]  # one for each choice
    options: Options
    shape: ReplyShape
    echo_text: str | None  # None unless the prompt is to be echoed
    echo_from: int  # the index of the first token to echo
    token_bytes: Callable[[int], bytes]  # gives what a token adds to the reply's text
    is_structured: bool  # The output must match a grammar, which a stop string would cut short.


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """Renders, tokenizes and checks prompts for one model."""

    vocab_size: int
    tokenizer: Tokenizer | IdsOnly
    template: ChatTemplate
    defaults: SamplingDefaults
    grammar_backend: GrammarBackend

    def tokenize(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        """Return a prompt's token ids. `add_special_tokens` applies only to plain text."""
        return self._encode(prompt, self.render(prompt), add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        """Return the text of these tokens."""
        self._check_token_ids(token_ids, "tokens")
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def render(self, prompt: Prompt) -> str:
        """Return the text that the model sees, or "" for a prompt of token ids."""
        if isinstance(prompt, Conversation):
            return self.template.render(prompt)
        if isinstance(prompt, ProgramPrompt):
            return programs.render(prompt.turns, self.template)
        return prompt if isinstance(prompt, str) else ""

    def preprocess_all(
        self, inputs: Sequence[PromptInput], max_length: int
    ) -> list[TokenizedPrompt]:
        """Preprocess a request's prompts, and refuse it if they are too large together."""
        num_biases = sum(item.options.n * len(item.options.logit_bias) for item in inputs)
        if num_biases > _MAX_LOGIT_BIASES:
            reason = f"its entries times the choices are more than {_MAX_LOGIT_BIASES}"
            raise invalid("logit_bias", reason)
        prompts = []
        num_tokens = 0
        num_echoed = 0
        for prompt_input in inputs:
            prompt = self.preprocess(prompt_input, max_length)
            prompts.append(prompt)
            num_tokens += len(prompt.requests[0].prompt)
            num_echoed += _num_echoed_entries(prompt)
            if num_tokens > _MAX_PROMPT_TOKENS:
                raise invalid("prompt", f"the prompts have more than {_MAX_PROMPT_TOKENS} tokens")
            if num_echoed > _MAX_ECHOED_ENTRIES:
                reason = f"the reply would have more than {_MAX_ECHOED_ENTRIES} tokens and logprobs"
                raise invalid("echo", reason)
        return prompts

    def preprocess(self, prompt_input: PromptInput, max_length: int) -> TokenizedPrompt:
        """Tokenize and check one prompt, and make a request for each of its choices.

        `max_length` is the limit on the tokens of the prompt and its completion together.
        """
        prompt = prompt_input.prompt
        options = prompt_input.options
        chat = prompt if isinstance(prompt, Conversation) else None
        text = self.render(prompt)
        token_ids, echo_from = self._tokens_to_run(prompt_input, text, max_length)
        max_tokens = _resolve_max_tokens(prompt_input, len(token_ids), max_length)

        shape = self._reply_shape(chat, text, options) if chat else ReplyShape()
        grammar = None
        if needs_grammar(options, chat):
            grammar = build_grammar(options, chat, shape=shape, backend=self.grammar_backend)
        # A worker always samples a token. If max_tokens is 0, `postprocess` drops it.
        choices = self.defaults.resolve(
            options, max(1, max_tokens), constrained=grammar is not None
        )
        namespace = page_hash.namespace(options.cache_salt, prompt_input.adapter)
        requests = [
            Request(
                prompt=token_ids,
                namespace=namespace,
                params=params,
                grammar=grammar,
                adapter=prompt_input.adapter,
            )
            for params in choices
        ]
        if scoring := _prompt_scoring(token_ids, echo_from, options):
            requests[0] = replace(requests[0], scoring=scoring)

        if options.echo and (echo_from or not isinstance(prompt, str | Conversation)):
            text = self.tokenizer.decode(list(token_ids[echo_from:]), skip_special_tokens=False)
        if options.skip_special_tokens:
            token_bytes = self.tokenizer.token_bytes
        else:
            token_bytes = self.tokenizer.spelling
        return TokenizedPrompt(
            requests=requests,
            options=options,
            shape=shape,
            echo_text=text if options.echo else None,
            echo_from=echo_from,
            token_bytes=token_bytes,
            is_structured=bool(options.constraint_fields) or shape.only_calls,
        )

    def _tokens_to_run(
        self, prompt_input: PromptInput, text: str, max_length: int
    ) -> tuple[tuple[int, ...], int]:
        """Return the token ids that the model runs on, and the index of the first to echo."""
        prompt = prompt_input.prompt
        choice = prompt.choice if isinstance(prompt, ProgramPrompt) else None
        full_text = text + (choice or "")
        # Tokenizing megabytes takes seconds, so refuse what cannot fit by its size alone.
        if len(full_text) > max_length * self.tokenizer.longest_token:
            raise _too_long(f"{len(full_text)} characters", max_length, _field_of(prompt))
        token_ids = self._encode(prompt, full_text)
        if not isinstance(prompt, ProgramPrompt) or choice is None:
            return tuple(token_ids), min(prompt_input.echo_from, len(token_ids))
        # A choice may merge with the token before it, as "yes" does with a space. The merged token
        # then counts as part of the choice.
        choice_start = shared_length(self._encode(prompt, text), token_ids)
        if choice_start == len(token_ids):
            raise invalid("choice", f"{choice!r:.100} adds no token to the text")
        if prompt.unconditional:
            return tuple(token_ids[choice_start:]), 0
        return tuple(token_ids), choice_start

    def _encode(self, prompt: Prompt, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the token ids of a prompt that has been rendered as `text`."""
        if len(text) > _MAX_PROMPT_CHARACTERS:
            raise invalid(_field_of(prompt), f"has more than {_MAX_PROMPT_CHARACTERS} characters")
        if isinstance(prompt, list):
            token_ids = prompt
        elif isinstance(prompt, ProgramPrompt):
            self._check_token_ids(prompt.known_token_ids, "known_token_ids")
            fresh_ids = self.tokenizer.encode(text, add_special_tokens=not prompt.has_roles)
            token_ids = programs.keep_known(prompt.known_token_ids, fresh_ids, self.tokenizer)
        elif isinstance(prompt, Conversation):  # A chat template writes the special tokens itself.
            token_ids = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            token_ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        self._check_token_ids(token_ids, _field_of(prompt))
        return token_ids

    def _check_token_ids(self, token_ids: Sequence[int], field: str) -> None:
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self.vocab_size):
            raise invalid(field, f"has a token id outside 0 to {self.vocab_size - 1}")

    def _reply_shape(self, chat: Conversation, text: str, options: Options) -> ReplyShape:
        return ReplyShape(
            thinking=self._thinking(chat, text, options),
            tool_names=tuple(tool.name for tool in chat.callable_tools.values()),
            tool_format=self.template.tool_format,
            several_calls=chat.may_call_several,
            calls_after_text=not options.constraint_fields,
            only_calls=chat.must_call,
        )

    def _thinking(self, chat: Conversation, text: str, options: Options) -> Thinking:
        """Return whether the reply to the rendered prompt `text` starts with reasoning."""
        text = text.rstrip()
        continued = chat.messages[-1].content if chat.continue_final_message else ""
        if text.endswith("<think>") or continued.rfind("<think>") > continued.rfind("</think>"):
            return "begun"
        if continued or text.endswith("</think>"):
            return "no"
        if needs_grammar(options, chat) and not self.template.supports_thinking:
            # The grammar would let this model open a <think> that it never learned to close.
            return "no"
        return "maybe"


def _resolve_max_tokens(prompt_input: PromptInput, num_prompt_tokens: int, max_length: int) -> int:
    """Return the caller's `max_tokens`, or else the room that the prompt leaves in `max_length`.

    Refuse an empty prompt, and a request that would be longer than `max_length`.
    """
    max_tokens = prompt_input.options.max_tokens
    field = _field_of(prompt_input.prompt)
    if not num_prompt_tokens:
        raise InvalidRequestError("the prompt is empty", field)
    min_output_tokens = 0 if max_tokens == 0 else 1
    if num_prompt_tokens + min_output_tokens > max_length:
        raise _too_long(f"{num_prompt_tokens} tokens", max_length, field)
    if max_tokens is None:
        return max_length - num_prompt_tokens
    if num_prompt_tokens + max_tokens > max_length:
        size = f"{num_prompt_tokens} tokens and max_tokens is {max_tokens}"
        raise _too_long(size, max_length, "max_tokens")
    return max_tokens


def _prompt_scoring(token_ids: tuple[int, ...], echo_from: int, options: Options) -> Scoring | None:
    """Return the request for the logprobs of the echoed tokens, if any are wanted."""
    first_scored = max(1, echo_from)  # No logits come before a prompt's first token.
    if not options.wants_prompt_logprobs or first_scored >= len(token_ids):
        return None
    return Scoring(
        start=first_scored - 1, targets=token_ids[first_scored:], top_logprobs=options.top_logprobs
    )


def _num_echoed_entries(prompt: TokenizedPrompt) -> int:
    """Count the tokens and top logprobs that a prompt's echoes add to the reply."""
    options = prompt.options
    if not options.echo:
        return 0
    num_tokens = len(prompt.requests[0].prompt) - prompt.echo_from
    return options.n * num_tokens * (1 + options.top_logprobs)


def _too_long(size: str, max_length: int, field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt has {size}, but the maximum context length here is {max_length} tokens for the"
        " prompt and its completion together",
        field,
    )


def _field_of(prompt: Prompt) -> str:
    """Return the name of the request field that holds this prompt, for errors."""
    return "messages" if isinstance(prompt, Conversation) else "prompt"
