"""The replies of SGLang's `/generate`."""

import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field

import orjson

from splitserve.common.meta_info import meta_info
from splitserve.errors import SplitserveError
from splitserve.gateway.api.openai.logprobs import Json
from splitserve.gateway.api.openai.replies import END_EVENT, error_body, event
from splitserve.gateway.api.sglang.requests import GenerateBody
from splitserve.reply import Chunk, Completion, Echo, ScoredToken


@dataclass
class _SoFar:
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    echo: Echo | None = None


class NativeReply:
    def __init__(self, body: GenerateBody) -> None:
        self._logprobs, self._id = body.logprobs, uuid.uuid4().hex
        self._is_list = body.is_batch or body.sampling_params[0].n > 1
        self._choices: defaultdict[int, _SoFar] = defaultdict(_SoFar)

    def whole(self, completions: Sequence[Completion]) -> bytes:
        replies = list(map(self._add, completions))
        return orjson.dumps(replies if self._is_list else replies[0])

    async def events(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[bytes]:
        """Each event has all of its choice so far."""
        try:
            async for chunk in chunks:
                yield event(self._add(chunk))
        except SplitserveError as error:
            yield event(error_body(error.http_status, str(error), error.field))
        yield END_EVENT

    def _add(self, part: Chunk | Completion) -> Json:
        own = self._choices[part.choice]
        own.text, own.echo = own.text + part.text, own.echo or part.echo
        own.tokens += part.tokens
        info = meta_info(own.tokens, own.echo, part.finish, self._logprobs)
        reply = {
            "text": own.text,
            "output_ids": [token.token_id for token in own.tokens],
            "meta_info": {"id": f"{self._id}-{part.choice}", **info},
        }
        return reply | {"index": part.choice} if self._is_list else reply
