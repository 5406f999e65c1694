"""A prompt and options to the requests that workers run. Slow enough to belong in a thread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from splitserve import naming
from splitserve.errors import InvalidRequestError
from splitserve.gateway.checked import invalid
from splitserve.gateway.choice import Plan
from splitserve.gateway.constraints import build_grammar, is_constrained
from splitserve.gateway.conversation import Conversation
from splitserve.gateway.defaults import Defaults
from splitserve.gateway.options import Options
from splitserve.gateway.reply_parser import ReplyShape
from splitserve.gateway.template import ChatTemplate
from splitserve.request import GrammarBackend, Request, Scoring
from splitserve.tokenizer import IdsOnly, Tokenizer

Prompt: TypeAlias = str | Conversation | list[int]

_MAX_CHARACTERS = 8 << 20  # Tokenizing takes over a hundred bytes of memory for each.
_MOST_BIASES, _MOST_ECHOED = 1 << 17, 1 << 22


@dataclass(frozen=True)
class Planner:
    vocabulary: int
    tokenizer: Tokenizer | IdsOnly
    template: ChatTemplate
    defaults: Defaults
    grammar_backend: GrammarBackend

    def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        return self._encode(prompt, self._text(prompt), add_special_tokens)

    def detokenize(self, tokens: list[int], skip_special_tokens: bool) -> str:
        self._check_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def plan_all(self, prompts: Sequence[Prompt], options: Options, limit: int) -> list[Plan]:
        if len(prompts) * options.n * len(options.logit_bias) > _MOST_BIASES:
            raise invalid(
                "logit_bias", f"its entries times the choices are more than {_MOST_BIASES}"
            )
        plans = [self.plan(prompt, options, limit) for prompt in prompts]
        echoed = options.echo * options.n * sum(len(plan.requests[0].prompt) for plan in plans)
        if echoed * (1 + options.top_logprobs) > _MOST_ECHOED:
            raise invalid(
                "echo", f"the reply would have more than {_MOST_ECHOED} tokens and logprobs"
            )
        return plans

    def plan(self, prompt: Prompt, options: Options, limit: int) -> Plan:
        """`limit` is the most tokens of a prompt and its completion."""
        text, chat = self._text(prompt), prompt if isinstance(prompt, Conversation) else None
        # Tokenizing megabytes takes seconds, so refuse what cannot fit by its size alone.
        if len(text) > limit * self.tokenizer.longest_token:
            raise _too_long(f"{len(text)} characters", limit, _field(prompt))
        tokens = tuple(self._encode(prompt, text))
        max_tokens = _max_tokens(len(tokens), options.max_tokens, limit, _field(prompt))
        constrained, namespace = is_constrained(options, chat), naming.namespace(options.cache_salt)
        shape = self._shape(chat, text, options) if chat else ReplyShape()
        grammar = build_grammar(options, chat, shape, self.grammar_backend) if constrained else None
        choices = self.defaults.resolve(options, max(1, max_tokens), constrained=constrained)
        requests = [Request(tokens, namespace, params, grammar=grammar) for params in choices]
        if options.scores_prompt and len(tokens) > 1:
            requests[0] = replace(requests[0], scoring=Scoring(0, tokens[1:], options.top_logprobs))
        if options.echo and isinstance(prompt, list):
            text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        skip = options.skip_special_tokens
        token_bytes = self.tokenizer.token_bytes if skip else self.tokenizer.spelling
        must_match = bool(options.constraints or (chat and chat.must_call))
        echo = text if options.echo else None
        return Plan(requests, options, shape, echo, token_bytes, must_match)

    def _text(self, prompt: Prompt) -> str:
        if isinstance(prompt, Conversation):
            return self.template.render(prompt)
        return prompt if isinstance(prompt, str) else ""

    def _encode(self, prompt: Prompt, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _MAX_CHARACTERS:
            raise invalid(_field(prompt), f"has more than {_MAX_CHARACTERS} characters")
        if isinstance(prompt, list):
            tokens = prompt
        else:  # A template writes the special tokens itself.
            add_special_tokens &= isinstance(prompt, str)
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        self._check_ids(tokens, _field(prompt))
        return tokens

    def _check_ids(self, tokens: list[int], field: str) -> None:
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
