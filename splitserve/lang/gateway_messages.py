"""A program's calls to a Fork request, and its responses to their results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from splitserve.client.messages import read_chunk, write_request
from splitserve.common import transcript
from splitserve.common.meta_info import LogprobsWanted, entry, meta_info
from splitserve.common.transcript import Turns
from splitserve.lang.backend import Call, Progress, Result, Session
from splitserve.lang.expressions import Gen, Select
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, ScoredToken, collect

# A program written for SGLang expects these, whatever generation_config.json says.
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_LOGPROB_OPTIONS = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "return_text_in_logprobs",
)


def width(call: Call) -> int:
    """How many choices the server runs for it."""
    if isinstance(call.step, Gen):
        return int(call.step.options.get("n", 1))
    return len(call.step.choices) * (1 + call.step.method.needs_unconditional)


def write_turns(turns: Turns) -> list[pb.Turn]:
    return [pb.Turn(role=turn.role, text=turn.text) for turn in turns]


class Exchange:
    """One request. Its calls have one memory: the tokens of the call before their fork."""

    def __init__(self, calls: Sequence[Call], session: Session) -> None:
        prefix = transcript.common([call.turns for call in calls])
        self.request = pb.ForkRequest(prefix=write_turns(prefix), known_token_ids=calls[0].memory)
        if session.retention_seconds:
            hint = pb.Retention(program=session.name, seconds=session.retention_seconds)
            self.request.retention.CopyFrom(hint)
        self._readers = [_Reader(call) for call in calls]
        self._places: list[tuple[int, int]] = []  # of each branch: its call, and its number there
        for index, call in enumerate(calls):
            turns = write_turns(transcript.after(prefix, call.turns))
            for number, branch in enumerate(_branches(call.step, session)):
                branch.turns.extend(turns)
                self.request.branches.append(branch)
                self._places.append((index, number))

    def read(self, responses: Iterable[pb.ForkResponse]) -> Iterator[tuple[int, Progress | Result]]:
        for response in responses:
            index, number = self._places[response.branch]
            if event := self._readers[index].read(number, response):
                yield index, event


class _Reader:
    def __init__(self, call: Call) -> None:
        self._step, self._unfinished = call.step, width(call)
        self._chunks: list[Chunk] = []
        self._prompts: dict[int, list[int]] = {}

    def read(self, branch: int, response: pb.ForkResponse) -> Progress | Result | None:
        chunk, step = read_chunk(response.response), self._step
        self._prompts.setdefault(branch, list(response.prompt_token_ids))
        self._chunks.append(replace(chunk, choice=branch + chunk.choice))  # One of the two is 0.
        self._unfinished -= chunk.finish is not None
        if not self._unfinished and isinstance(step, Gen):
            return _generated(step, collect(self._chunks), self._prompts[0])
        if not self._unfinished and isinstance(step, Select):
            return _selected(step, collect(self._chunks), self._prompts)
        if isinstance(step, Gen) and chunk.text and not chunk.choice:
            return Progress(chunk.text, partial(self._meta_so_far, step, len(self._chunks)))
        return None

    def _meta_so_far(self, step: Gen, count: int) -> dict[str, Any]:
        chunks = [chunk for chunk in self._chunks[:count] if not chunk.choice]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        return meta_info(tokens, chunks[0].echo, chunks[-1].finish, _logprobs(step))


def _branches(step: Gen | Select, session: Session) -> Iterator[pb.Branch]:
    common = {"cache_salt": session.cache_salt, "model": session.model}
    if isinstance(step, Gen):
        options = {k: v for k, v in step.options.items() if k not in _LOGPROB_OPTIONS}
        wanted = _logprobs(step) or LogprobsWanted()
        options |= {"top_logprobs": wanted.top, "echo": wanted.echo_from is not None}
        written = write_request([], _NEUTRAL | options | common)
        yield pb.Branch(options=written, echo_from=wanted.echo_from)
        return
    scoring = write_request([], {"max_tokens": 0, "echo": True} | common)
    for alone in (False, True)[: 1 + step.method.needs_unconditional]:
        for choice in step.choices:
            yield pb.Branch(options=scoring, choice=choice, unconditional=alone)


def _logprobs(step: Gen) -> LogprobsWanted | None:
    asked, start, top, with_text = map(step.options.get, _LOGPROB_OPTIONS)
    start = -1 if start is None else start
    return LogprobsWanted(start, top or 0, bool(with_text)) if asked else None


def _generated(step: Gen, completions: list[Completion], prompt: list[int]) -> Result:
    metas = []
    for each in completions:
        # To the server, a stop string cuts a grammar short. It is how a number ends.
        ended = step.dtype and each.finish.matched_stop
        finish = replace(each.finish, reason="stop") if ended else each.finish
        metas.append(meta_info(each.tokens, each.echo, finish, _logprobs(step)))
    first = completions[0]
    return Result(
        [each.text for each in completions], metas, prompt + _spelling(first.tokens, first.text)
    )


def _spelling(tokens: Sequence[ScoredToken], text: str) -> list[int]:
    """The tokens that lie wholly in the text. A stop string or an end token does not."""
    size, ends = len(text.encode()), accumulate(len(token.data) for token in tokens)
    return [t.token_id for t, end in zip(tokens, ends, strict=True) if t.data and end <= size]


def _selected(step: Select, scored: list[Completion], prompts: dict[int, list[int]]) -> Result:
    entries = [[entry(token) for token in each.echo.tokens] for each in scored if each.echo]
    count = len(step.choices)
    best, meta = step.method.decide(entries[:count], entries[count:])
    finish = scored[best].finish
    counts = {"prompt_tokens": finish.prompt_tokens, "cached_tokens": finish.trace.cached}
    return Result([step.choices[best]], [meta | counts], prompts[best])
