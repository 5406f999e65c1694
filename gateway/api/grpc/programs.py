"""Converts the gRPC messages of `splitserve.lang` programs to the gateway's own types, and back."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from splitserve.common import transcript
from splitserve.common.image_marks import IMAGE_MARK, marks_in
from splitserve.common.transcript import Turn, Turns
from splitserve.gateway import budget
from splitserve.gateway.api.grpc.messages import read_options, read_token_ids, response_parts
from splitserve.gateway.pipeline import GenerationJob
from splitserve.gateway.preprocess.preprocessor import PromptInput, TokenizedPrompt
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.images import ImageSource
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk
from splitserve.request import MAX_CHOICES, Retention

_MAX_TURNS = 32768
_MAX_PREFIX_CHARACTERS = 1 << 28  # the limit on the prefix's length times the number of branches
_MAX_PROGRAM_ID_CHARACTERS = 128
_MAX_BYTES_PER_CHARACTER = 4


class ForkCall:
    """One `Fork` call, in which several branches continue one prefix. Each branch is a prompt."""

    def __init__(self, request: pb.ForkRequest) -> None:
        """Check the request, and make its job."""
        # Each branch's prompt tokens, until its first response has carried them to the program.
        self._unsent_prompts: dict[int, Sequence[int]] = {}
        if not 0 < len(request.branches) <= MAX_CHOICES:
            raise invalid("branches", f"there must be 1 to {MAX_CHOICES}")
        prefix = read_turns(request.prefix)
        known_token_ids = read_token_ids(request.known_token_ids)
        prefix_characters = ProgramPrompt(turns=prefix).estimated_characters
        if prefix_characters * len(request.branches) > _MAX_PREFIX_CHARACTERS:
            raise invalid("branches", "there are too many for a prefix of this size")
        images = _read_images(request)
        inputs = [
            _read_branch(branch, prefix, known_token_ids, images) for branch in request.branches
        ]
        for field in ("cache_salt", "model"):
            if len({getattr(item.options, field) for item in inputs}) > 1:
                raise invalid(field, "must be the same in all branches")
        self.job = GenerationJob(
            inputs=inputs,
            shares_prefix=True,
            retention=_read_retention(request),
            on_tokenized=self._keep_prompts,
        )
        self._first_choices = self.job.first_choices  # of each branch

    def write_chunk(self, chunk: Chunk) -> bytes:
        """Return the encoded `ForkResponse` for a chunk.

        The chunk's choice is numbered over the whole job, and the response's within its branch.
        """
        branch = bisect_right(self._first_choices, chunk.choice) - 1
        parts = response_parts(replace(chunk, choice=chunk.choice - self._first_choices[branch]))
        prompt_token_ids = self._unsent_prompts.pop(branch, ())
        header = pb.ForkResponse(branch=branch, prompt_token_ids=prompt_token_ids)
        encoded_parts = [pb.ForkResponse(response=part).SerializeToString() for part in parts]
        return b"".join([header.SerializeToString(), *encoded_parts])

    def _keep_prompts(self, prompts: list[TokenizedPrompt]) -> None:
        self._unsent_prompts = {
            branch: prompt.requests[0].prompt for branch, prompt in enumerate(prompts)
        }


def read_turns(messages: Sequence[pb.Turn]) -> Turns:
    """Check a program's turns, and return them. An empty list gives one empty turn."""
    if len(messages) > _MAX_TURNS:
        raise invalid("turns", f"there are more than {_MAX_TURNS}")
    turns = tuple(Turn(message.role, message.text) for message in messages)
    for turn in turns:
        if turn.role and turn.role not in transcript.ROLES:
            raise invalid("turns", f"{turn.role!r:.50} is not one of the roles {transcript.ROLES}")
    return turns or transcript.EMPTY


def _read_images(request: pb.ForkRequest) -> dict[str, ImageSource]:
    """Return a call's images by their marks."""
    if not all(map(IMAGE_MARK.fullmatch, request.image_urls)):
        raise invalid("image_urls", "each key must be <image HASH>, with 32 hexadecimal digits")
    urls = request.image_urls.items()
    return {mark: ImageSource(url, f"image_urls.{mark}", mark=mark) for mark, url in urls}


def _read_branch(
    branch: pb.Branch, prefix: Turns, known_token_ids: list[int], images: dict[str, ImageSource]
) -> PromptInput:
    if branch.options.HasField("prompt") or branch.options.prompts:
        raise invalid("options.prompt", "a branch has turns instead")
    options = read_options(branch.options)
    turns = read_turns(branch.turns)
    choice = branch.choice if branch.HasField("choice") else None
    if turns[0].role not in ("", prefix[-1].role):
        raise invalid("turns", "a branch's first turn must have the role of the prefix's last")
    if branch.unconditional and choice is None:
        raise invalid("unconditional", "needs a choice")
    if (branch.echo_from or choice is not None) and not options.echo:
        raise invalid("echo", "must be true with echo_from or a choice")
    # Each branch has its own list of turns, and its own copy of the prefix's last text.
    copied_bytes = sys.getsizeof(prefix[-1].text) + sys.getsizeof(turns[0].text)
    if not turns[0].text.isascii():
        copied_bytes = _MAX_BYTES_PER_CHARACTER * (len(prefix[-1].text) + len(turns[0].text))
    budget.charge(sys.getsizeof(prefix) + copied_bytes, "a prompt for each branch")
    turns = transcript.joined(prefix, turns)
    prompt = ProgramPrompt(
        turns=turns,
        images=[images[mark] for mark in marks_in(turns, images)],
        known_token_ids=known_token_ids,
        choice=choice,
        unconditional=branch.unconditional,
    )
    return PromptInput(prompt, options, echo_from=branch.echo_from)


def _read_retention(request: pb.ForkRequest) -> Retention | None:
    if not request.HasField("retention"):
        return None
    retention = Retention(program=request.retention.program, seconds=request.retention.seconds)
    has_valid_id = 0 < len(retention.program) <= _MAX_PROGRAM_ID_CHARACTERS
    has_valid_seconds = retention.seconds >= 0  # NaN fails this too.
    if not has_valid_id or not has_valid_seconds:
        raise invalid(
            "retention",
            f"needs a program of 1 to {_MAX_PROGRAM_ID_CHARACTERS} characters, and seconds from 0",
        )
    return retention
