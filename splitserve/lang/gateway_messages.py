"""Turns a program's calls into one gRPC Fork request, and its responses into their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from splitserve.client.messages import read_chunk, write_request
from splitserve.common import transcript
from splitserve.common.meta_info import LogprobsWanted, logprob_entry, meta_info
from splitserve.common.transcript import Turns
from splitserve.lang.backend import Call, Progress, Result, Session
from splitserve.lang.expressions import Gen, Select
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk, Completion, Finish, ScoredToken, collect

# A program written for SGLang expects these, whatever generation_config.json says.
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
LOGPROB_OPTIONS = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "return_text_in_logprobs",
)


def num_choices(call: Call) -> int:
    """Return how many choices the server runs for a call."""
    if isinstance(call.step, Gen):
        return int(call.step.options.get("n", 1))
    passes = 2 if call.step.method.needs_unconditional else 1
    return passes * len(call.step.choices)


def write_turns(turns: Turns) -> list[pb.Turn]:
    """Convert turns to their gRPC messages."""
    return [pb.Turn(role=turn.role, text=turn.text) for turn in turns]


class ForkExchange:
    """One Fork request, and the readers of its responses.

    A `gen` is one branch of the request, and a `select` has a branch for each choice. The calls
    come from one fork, so they share `Call.memory`: the tokens of the last call before the fork.
    """

    def __init__(self, calls: Sequence[Call], session: Session) -> None:
        prefix = transcript.common_prefix([call.turns for call in calls])
        self.request = pb.ForkRequest(prefix=write_turns(prefix), known_token_ids=calls[0].memory)
        if session.retention_seconds:
            hint = pb.Retention(program=session.name, seconds=session.retention_seconds)
            self.request.retention.CopyFrom(hint)
        self._readers = [_CallReader(call) for call in calls]
        # For each branch of the request: its call's index, and its own index within that call.
        self._origins: list[tuple[int, int]] = []
        for call_index, call in enumerate(calls):
            self.request.image_urls.update(session.images_in(call.turns))
            turns = write_turns(transcript.suffix_after(prefix, call.turns))
            for branch_index, branch in enumerate(_branches(call.step, session)):
                branch.turns.extend(turns)
                self.request.branches.append(branch)
                self._origins.append((call_index, branch_index))

    def read(self, responses: Iterable[pb.ForkResponse]) -> Iterator[tuple[int, Progress | Result]]:
        """Yield the events in the responses, each with the index of its call."""
        for response in responses:
            call_index, branch_index = self._origins[response.branch]
            if event := self._readers[call_index].read(branch_index, response):
                yield call_index, event


class _CallReader:
    """Collects the responses that belong to one call."""

    def __init__(self, call: Call) -> None:
        self._step = call.step
        self._num_unfinished = num_choices(call)
        self._chunks: list[Chunk] = []
        self._prompts: dict[int, list[int]] = {}  # the prompt's tokens, by branch

    def read(self, branch: int, response: pb.ForkResponse) -> Progress | Result | None:
        """Take in one response. Return the call's result if all of its choices have finished.

        Until then, return any new text of a `gen`'s first choice, or else None.
        """
        step = self._step
        chunk = read_chunk(response.response)
        self._prompts.setdefault(branch, list(response.prompt_token_ids))
        # A gen has one branch with n choices. A select has many branches with one choice each.
        self._chunks.append(replace(chunk, choice=branch + chunk.choice))
        if chunk.finish is not None:
            self._num_unfinished -= 1
        if not self._num_unfinished:
            if isinstance(step, Gen):
                return _gen_result(step, collect(self._chunks), self._prompts[0])
            return _select_result(step, collect(self._chunks), self._prompts)
        if isinstance(step, Gen) and chunk.text and chunk.choice == 0:
            return Progress(chunk.text, partial(self._meta_info_so_far, step, len(self._chunks)))
        return None

    def _meta_info_so_far(self, step: Gen, num_chunks: int) -> dict[str, Any]:
        chunks = [chunk for chunk in self._chunks[:num_chunks] if chunk.choice == 0]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        return meta_info(tokens, chunks[0].echo, chunks[-1].finish, logprobs_wanted(step.options))


def _branches(step: Gen | Select, session: Session) -> Iterator[pb.Branch]:
    """Yield the `Branch` messages of a Fork request for one call. The caller adds their turns."""
    session_options = {"cache_salt": session.cache_salt, "model": session.model}
    if isinstance(step, Gen):
        options = {
            name: value for name, value in step.options.items() if name not in LOGPROB_OPTIONS
        }
        wanted = logprobs_wanted(step.options) or LogprobsWanted()
        options |= {"top_logprobs": wanted.top, "echo": wanted.echo_from is not None}
        if step.separates_reasoning:
            options["skip_special_tokens"] = False  # Some models' tags are special tokens.
        request = write_request([], _NEUTRAL | options | session_options)
        yield pb.Branch(options=request, echo_from=wanted.echo_from)
        return
    scoring = write_request([], {"max_tokens": 0, "echo": True} | session_options)
    for choice in step.choices:
        yield pb.Branch(options=scoring, choice=choice, unconditional=False)
    if step.method.needs_unconditional:
        for choice in step.choices:
            yield pb.Branch(options=scoring, choice=choice, unconditional=True)


def logprobs_wanted(options: Mapping[str, Any]) -> LogprobsWanted | None:
    """Return the logprobs that the `LOGPROB_OPTIONS` among these ask for, if any."""
    if not options.get("return_logprob"):
        return None
    return LogprobsWanted(
        start=options.get("logprob_start_len", -1),
        top=options.get("top_logprobs_num") or 0,
        with_text=bool(options.get("return_text_in_logprobs")),
    )


def _gen_result(step: Gen, completions: list[Completion], prompt: list[int]) -> Result:
    """Build the result of a `gen`.

    Its `memory` is the token ids of the prompt and the first choice, for the next call to reuse.
    """
    meta_infos = []
    for completion in completions:
        finish = typed_finish(completion.finish) if step.dtype else completion.finish
        meta_infos.append(
            meta_info(completion.tokens, completion.echo, finish, logprobs_wanted(step.options))
        )
    first = completions[0]
    return Result(
        values=[completion.text for completion in completions],
        meta_infos=meta_infos,
        memory=prompt + _tokens_within(first.tokens, first.text),
    )


def typed_finish(finish: Finish) -> Finish:
    """Return the finish of a call with a `dtype`.

    The server sees a stop string as cutting a grammar short, but it is how a number ends.
    """
    return replace(finish, reason="stop") if finish.matched_stop else finish


def _tokens_within(tokens: Sequence[ScoredToken], text: str) -> list[int]:
    """Return the ids of the tokens that lie wholly in `text`.

    This leaves out an end token, and the tokens of a stop string that was trimmed from the text.
    """
    num_bytes = len(text.encode())
    ends = accumulate(len(token.data) for token in tokens)
    return [
        token.token_id
        for token, end in zip(tokens, ends, strict=True)
        if token.data and end <= num_bytes
    ]


def _select_result(
    step: Select, completions: list[Completion], prompts: dict[int, list[int]]
) -> Result:
    """Build the result of a `select`.

    Its `memory` is the token ids of the prompt and the best choice, for the next call to reuse.
    """
    echoes = [completion.echo for completion in completions if completion.echo]
    scored = [[logprob_entry(token) for token in echo.tokens] for echo in echoes]
    count = len(step.choices)
    best, info = step.method.decide(in_context=scored[:count], alone=scored[count:])
    finish = completions[best].finish
    counts = {"prompt_tokens": finish.prompt_tokens, "cached_tokens": finish.trace.cached}
    return Result(values=[step.choices[best]], meta_infos=[info | counts], memory=prompts[best])
