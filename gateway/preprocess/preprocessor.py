"""A prompt and options to the requests that workers run. Slow enough to belong in a thread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from splitserve.common import page_hash
from splitserve.errors import InvalidRequestError
from splitserve.gateway.chat.grammar import build_grammar, is_constrained
from splitserve.gateway.chat.output_parser import ReplyShape
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.postprocess.choice import TokenizedPrompt
from splitserve.gateway.preprocess import programs
from splitserve.gateway.preprocess.defaults import Defaults
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.conversation import Conversation
from splitserve.gateway.schema.options import Options
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.request import GrammarBackend, Request, Scoring, shared_length

Prompt: TypeAlias = str | Conversation | ProgramPrompt | list[int]

_MAX_CHARACTERS = 8 << 20  # Tokenizing takes over a hundred bytes of memory for each.
_MAX_BIASES, _MAX_ECHOED, _MAX_TOKENS = 1 << 17, 1 << 22, 1 << 25


class PromptInput(NamedTuple):
    prompt: Prompt
    options: Options
    echo_from: int = 0  # the first token to give back
    adapter: str = ""  # the digest of the one that its options name


@dataclass(frozen=True)
class Preprocessor:
    vocabulary: int
    tokenizer: Tokenizer | IdsOnly
    template: ChatTemplate
    defaults: Defaults
    grammar_backend: GrammarBackend

    def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        return self._encode(prompt, self.render(prompt), add_special_tokens)

    def detokenize(self, tokens: list[int], skip_special_tokens: bool) -> str:
        self._check_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def render(self, prompt: Prompt) -> str:
        if isinstance(prompt, Conversation):
            return self.template.render(prompt)
        if isinstance(prompt, ProgramPrompt):
            return programs.render(prompt.turns, self.template)
        return prompt if isinstance(prompt, str) else ""

    def plan_all(self, asks: Sequence[PromptInput], limit: int) -> list[TokenizedPrompt]:
        if sum(ask.options.n * len(ask.options.logit_bias) for ask in asks) > _MAX_BIASES:
            raise invalid(
                "logit_bias", f"its entries times the choices are more than {_MAX_BIASES}"
            )
        plans, tokens, echoed = [], 0, 0
        for ask in asks:
            plans.append(plan := self.plan(ask, limit))
            length, options = len(plan.requests[0].prompt), ask.options
            tokens += length
            echoed += (
                options.echo * options.n * (length - plan.echo_from) * (1 + options.top_logprobs)
            )
            if tokens > _MAX_TOKENS:
                raise invalid("prompt", f"the prompts have more than {_MAX_TOKENS} tokens")
            if echoed > _MAX_ECHOED:
                raise invalid(
                    "echo", f"the reply would have more than {_MAX_ECHOED} tokens and logprobs"
                )
        return plans

    def plan(self, ask: PromptInput, limit: int) -> TokenizedPrompt:
        """`limit` is the most tokens of a prompt and its completion."""
        prompt, options = ask.prompt, ask.options
        text, chat = self.render(prompt), prompt if isinstance(prompt, Conversation) else None
        tokens, echo_from = self._tokens(ask, text, limit)
        max_tokens = _max_tokens(len(tokens), options.max_tokens, limit, _field(prompt))
        constrained = is_constrained(options, chat)
        namespace = page_hash.namespace(options.cache_salt, ask.adapter)
        shape = self._shape(chat, text, options) if chat else ReplyShape()
        grammar = build_grammar(options, chat, shape, self.grammar_backend) if constrained else None
        choices = self.defaults.resolve(options, max(1, max_tokens), constrained=constrained)
        requests = [
            Request(tokens, namespace, params, (), grammar, adapter=ask.adapter)
            for params in choices
        ]
        if options.scores_prompt and len(tokens) > (first := max(1, echo_from)):
            scoring = Scoring(first - 1, tokens[first:], options.top_logprobs)
            requests[0] = replace(requests[0], scoring=scoring)
        if options.echo and (echo_from or not isinstance(prompt, str | Conversation)):
            text = self.tokenizer.decode(list(tokens[echo_from:]), skip_special_tokens=False)
        skip = options.skip_special_tokens
        token_bytes = self.tokenizer.token_bytes if skip else self.tokenizer.spelling
        must_match = bool(options.constraints or (chat and chat.must_call))
        echo = text if options.echo else None
        return TokenizedPrompt(requests, options, shape, echo, echo_from, token_bytes, must_match)

    def _tokens(self, ask: PromptInput, text: str, limit: int) -> tuple[tuple[int, ...], int]:
        """The tokens to run, and the first of them to give back."""
        prompt = ask.prompt
        choice = prompt.choice if isinstance(prompt, ProgramPrompt) else None
        whole = text + (choice or "")
        # Tokenizing megabytes takes seconds, so refuse what cannot fit by its size alone.
        if len(whole) > limit * self.tokenizer.longest_token:
            raise _too_long(f"{len(whole)} characters", limit, _field(prompt))
        tokens = self._encode(prompt, whole)
        if not isinstance(prompt, ProgramPrompt) or choice is None:
            return tuple(tokens), min(ask.echo_from, len(tokens))
        # A choice may join the token before it, as "yes" does a space. Then that is scored too.
        start = shared_length(self._encode(prompt, text), tokens)
        if start == len(tokens):
            raise invalid("choice", f"{choice!r:.100} adds no token to the text")
        return (tuple(tokens[start:]), 0) if prompt.unconditional else (tuple(tokens), start)

    def _encode(self, prompt: Prompt, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _MAX_CHARACTERS:
            raise invalid(_field(prompt), f"has more than {_MAX_CHARACTERS} characters")
        if isinstance(prompt, list):
            tokens = prompt
        elif isinstance(prompt, ProgramPrompt):
            self._check_ids(prompt.known, "known_token_ids")
            anew = self.tokenizer.encode(text, add_special_tokens=not prompt.has_roles)
            tokens = programs.keep_known(prompt.known, anew, self.tokenizer)
        else:  # A template writes the special tokens itself.
            add_special_tokens &= isinstance(prompt, str)
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        self._check_ids(tokens, _field(prompt))
        return tokens

    def _check_ids(self, tokens: Sequence[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise invalid(field, f"has a token id outside 0 to {self.vocabulary - 1}")

    def _shape(self, chat: Conversation, text: str, options: Options) -> ReplyShape:
        final = chat.messages[-1].content if chat.continue_final_message else ""
        thinking: Literal["no", "maybe", "begun"] = "maybe"
        if text.rstrip().endswith("<think>") or final.rfind("<think>") > final.rfind("</think>"):
            thinking = "begun"
        elif final or text.rstrip().endswith("</think>"):
            thinking = "no"
        elif is_constrained(options, chat) and not self.template.thinks:
            thinking = "no"  # Or the grammar would let a model wander off that never comes back.
        return ReplyShape(
            thinking,
            tuple(tool.name for tool in chat.callable_tools.values()),
            self.template.tool_format,
            chat.may_call_several,
            calls_after_text=not options.constraints,
            only_calls=chat.must_call,
        )


def _max_tokens(prompt_length: int, asked: int | None, limit: int, field: str) -> int:
    if not prompt_length:
        raise InvalidRequestError("the prompt is empty", field)
    if prompt_length + (asked != 0) > limit:
        raise _too_long(f"{prompt_length} tokens", limit, field)
    if asked is None:
        return limit - prompt_length
    if prompt_length + asked > limit:
        raise _too_long(f"{prompt_length} tokens and max_tokens is {asked}", limit, "max_tokens")
    return asked


def _too_long(size: str, limit: int, field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt has {size}, but the maximum context length here is {limit} tokens for the"
        " prompt and its completion together",
        field,
    )


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
