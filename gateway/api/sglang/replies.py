"""Writes the reply of SGLang's `/generate`, streamed or whole."""

import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field

import orjson

from splitserve.common.meta_info import meta_info
from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.http.generation import DONE_EVENT, data_event, error_event
from splitserve.gateway.api.sglang.requests import GenerateBody
from splitserve.reply import Chunk, Completion, Echo, ScoredToken


@dataclass
class _ChoiceSoFar:
    """All the output that one choice has had."""

    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    echo: Echo | None = None


class GenerateWriter:
    """Writes one reply: an object for a single choice, or a list of them for several."""

    def __init__(self, body: GenerateBody) -> None:
        self._logprobs = body.logprobs
        self._reply_id = uuid.uuid4().hex
        self._is_list = body.is_batch or body.sampling_params[0].n > 1
        self._choices: defaultdict[int, _ChoiceSoFar] = defaultdict(_ChoiceSoFar)

    def write_whole(self, completions: Sequence[Completion]) -> bytes:
        """Return the JSON of a reply that is not streamed."""
        replies = [self._extend_choice(completion) for completion in completions]
        return orjson.dumps(replies if self._is_list else replies[0])

    async def write_events(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[bytes]:
        """Yield the server-sent events of a streamed reply.

        As in SGLang, an event repeats all of its choice's output so far, and is not a delta.
        """
        try:
            async for chunk in chunks:
                yield data_event(self._extend_choice(chunk))
        except SplitserveError as error:
            yield error_event(error)
        yield DONE_EVENT

    def _extend_choice(self, output: Chunk | Completion) -> Json:
        """Add output to its choice, and return the JSON of that choice so far."""
        choice = self._choices[output.choice]
        choice.text += output.text
        choice.tokens += output.tokens
        choice.echo = choice.echo or output.echo
        info = meta_info(choice.tokens, choice.echo, finish=output.finish, logprobs=self._logprobs)
        reply: Json = {
            "text": choice.text,
            "output_ids": [token.token_id for token in choice.tokens],
            "meta_info": {"id": f"{self._reply_id}-{output.choice}", **info},
        }
        if self._is_list:
            reply["index"] = output.choice
        return reply
