"""One choice's tokens to chunks: bytes, whole characters, stop strings, then the parser."""

import asyncio
import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.gateway.chat.output_parser import OutputParser, ReplyShape
from splitserve.gateway.postprocess.detokenizer import Detokenizer
from splitserve.gateway.schema.options import Options
from splitserve.reply import Candidate, Chunk, Echo, Finish, FinishReason, ScoredToken, join_calls
from splitserve.request import Request, Score, Token


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt's work, and how to read what comes of it."""

    requests: list[Request]  # one for each choice
    options: Options
    shape: ReplyShape
    echo: str | None
    echo_from: int
    token_bytes: Callable[[int], bytes]
    must_match: bool  # whether the text has a grammar that a stop string would break


class Choice:
    def __init__(self, plan: TokenizedPrompt, branch: int, index: int) -> None:
        self._plan, self._request, self._index = plan, plan.requests[branch], index
        options, self._count = plan.options, 0
        self._text = Detokenizer(options.stop, options.stop_regex, keep_stop=options.no_stop_trim)
        self._parser = OutputParser(plan.shape, self._id_seed() if plan.shape.tool_names else b"")

    def read(self, arrived: list[Token]) -> Chunk:
        """Token by token, so that where a reply ends does not depend on how they were batched."""
        kept: list[ScoredToken] = []
        reason: FinishReason | None = None
        for token in arrived:
            if self._plan.options.max_tokens == 0:  # It was sampled only to score the prompt.
                reason = "length"
                break
            kept.append(scored(Score(token.id, token.logprob, token.top), self._plan.token_bytes))
            if reason := self._feed(token):
                break
        parsed, counts = self._parser.take(), (len(self._request.prompt), self._count)
        return Chunk(
            choice=self._index,
            text="".join(parsed.text),
            reasoning="".join(parsed.reasoning),
            tool_calls=join_calls(parsed.calls),
            tokens=tuple(kept),
            finish=Finish(reason, *counts, token.trace, self._text.matched) if reason else None,
        )

    def _feed(self, token: Token) -> FinishReason | None:
        self._count += 1
        text, parser, last = self._text, self._parser, token.finish is not None
        data = b"" if token.finish == "stop" else self._plan.token_bytes(token.id)
        piece = text.feed(data, last=last, may_stop=self._count > self._plan.options.min_tokens)
        parser.feed(piece, last=last or text.stopped)
        if parser.satisfied and not parser.cut_short:
            return "tool_calls"
        if parser.cut_short or (text.stopped and self._plan.must_match):
            return "length"  # Any other reason would promise something whole.
        reason = "stop" if text.stopped else token.finish
        return "tool_calls" if reason == "stop" and parser.call_count else reason

    def _id_seed(self) -> bytes:
        """A request is a value down to its calls' ids."""
        assert self._request.params
        seed = self._request.params.seed.to_bytes(8)
        return hashlib.sha256(seed + array("I", self._request.prompt).tobytes()).digest()


class PlanReader:
    """A plan's choices. If the prompt is to be given back, nothing else comes before it."""

    def __init__(self, plan: TokenizedPrompt, first: int) -> None:
        self._plan, self._first = plan, first
        self._choices = [Choice(plan, at, first + at) for at in range(len(plan.requests))]
        self._echo_due = plan.echo is not None
        self._waiting: list[Chunk] = []

    async def read(self, number: int, tokens: list[Token]) -> tuple[list[Chunk], bool]:
        """The chunks that can be sent, and whether this choice has finished."""
        self._waiting.append(chunk := self._choices[number - self._first].read(tokens))
        if self._echo_due and number == self._first:  # Only the first choice scores the prompt.
            echo = await asyncio.to_thread(_echo, self._plan, tokens[0].prompt_scores)
            numbers = range(number, number + len(self._choices))
            self._waiting[:0] = [Chunk(choice=each, echo=echo) for each in numbers]
            self._echo_due = False
        ready, self._waiting = ([], self._waiting) if self._echo_due else (self._waiting, [])
        return ready, chunk.finish is not None


def _echo(plan: TokenizedPrompt, scores: tuple[Score, ...]) -> Echo:
    prompt = plan.requests[0].prompt
    unscored = prompt[plan.echo_from : len(prompt) - len(scores)]
    tokens = [ScoredToken(token, None, plan.token_bytes(token)) for token in unscored]
    return Echo(plan.echo or "", (*tokens, *(scored(each, plan.token_bytes) for each in scores)))


def scored(score: Score, token_bytes: Callable[[int], bytes]) -> ScoredToken:
    top = tuple(Candidate(token, logprob, token_bytes(token)) for token, logprob in score.top)
    return ScoredToken(score.token, score.logprob, token_bytes(score.token), top)
