"""The gRPC messages of programs, to the gateway's own types and back."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from splitserve.common import transcript
from splitserve.common.transcript import Turn, Turns
from splitserve.gateway.api.grpc.messages import read_ids, read_options, write_chunk
from splitserve.gateway.pipeline import GenerationJob
from splitserve.gateway.postprocess.choice import TokenizedPrompt
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.schema.base import invalid
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk
from splitserve.request import MAX_CHOICES, Retention

_MAX_TURNS = 32768
_MAX_CHARACTERS = 1 << 28  # of all branches, each with the prefix


class Fork:
    def __init__(self, request: pb.ForkRequest) -> None:
        self._request = request
        self._first_choices: list[int] = []
        self._unsent: dict[int, Sequence[int]] = {}  # each branch's prompt

    def read(self) -> GenerationJob:
        request = self._request
        if not 0 < len(request.branches) <= MAX_CHOICES:
            raise invalid("branches", f"there must be 1 to {MAX_CHOICES}")
        prefix, known = read_turns(request.prefix), read_ids(request.known_token_ids)
        if len(ProgramPrompt(prefix)) * len(request.branches) > _MAX_CHARACTERS:
            raise invalid("branches", "there are too many for a prefix of this size")
        asks = [_read_branch(branch, prefix, known) for branch in request.branches]
        for field in ("cache_salt", "model"):
            if len({getattr(ask.options, field) for ask in asks}) > 1:
                raise invalid(field, "must be the same in all branches")
        work = GenerationJob(asks, True, _read_retention(request), self._note)
        self._first_choices = work.first_choices
        return work

    def write(self, chunk: Chunk) -> pb.ForkResponse:
        branch = bisect_right(self._first_choices, chunk.choice) - 1
        response = write_chunk(replace(chunk, choice=chunk.choice - self._first_choices[branch]))
        prompt = self._unsent.pop(branch, ())
        return pb.ForkResponse(branch=branch, response=response, prompt_token_ids=prompt)

    def _note(self, plans: list[TokenizedPrompt]) -> None:
        self._unsent = {branch: plan.requests[0].prompt for branch, plan in enumerate(plans)}


def read_turns(given: Sequence[pb.Turn]) -> Turns:
    if len(given) > _MAX_TURNS:
        raise invalid("turns", f"there are more than {_MAX_TURNS}")
    turns = tuple(Turn(turn.role, turn.text) for turn in given)
    for role in {turn.role for turn in turns} - {"", *transcript.ROLES}:
        raise invalid("turns", f"{role!r:.50} is not one of the roles {transcript.ROLES}")
    return turns or transcript.EMPTY


def _read_branch(branch: pb.Branch, prefix: Turns, known: list[int]) -> PromptInput:
    if branch.options.HasField("prompt") or branch.options.prompts:
        raise invalid("options.prompt", "a branch has turns instead")
    options, turns = read_options(branch.options), read_turns(branch.turns)
    choice = branch.choice if branch.HasField("choice") else None
    if turns[0].role not in ("", prefix[-1].role):
        raise invalid("turns", "a branch's first turn must have the role of the prefix's last")
    if branch.unconditional and choice is None:
        raise invalid("unconditional", "needs a choice")
    if (branch.echo_from or choice is not None) and not options.echo:
        raise invalid("echo", "must be true with echo_from or a choice")
    prompt = ProgramPrompt(transcript.joined(prefix, turns), known, choice, branch.unconditional)
    return PromptInput(prompt, options, branch.echo_from)


def _read_retention(request: pb.ForkRequest) -> Retention | None:
    if not request.HasField("retention"):
        return None
    hint = Retention(request.retention.program, request.retention.seconds)
    if not 0 < len(hint.program) <= 128 or not hint.seconds >= 0:
        raise invalid("retention", "needs a program of 1 to 128 characters, and seconds from 0")
    return hint
