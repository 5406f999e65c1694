"""Writes and reads the responses of a `Generate` stream. This runs for every token.

A response has most of its tokens in columns, as `PlainTokens`, and each other event as an `Output`.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Token, Trace
from splitserve.rpc import wire


class ResponseWriter:
    """Collects the events of a stream's branches, in order, until a response is taken."""

    def __init__(self, on_first_event: Callable[[], None]) -> None:
        """`on_first_event` is called whenever there comes to be a response to take."""
        self._on_first_event = on_first_event
        self._outputs: list[pb.Output] = []
        self._plain_tokens: list[tuple[int, int, float, float]] = []

    def add_output(self, output: pb.Output) -> None:
        """Add an encoded event."""
        if not self._outputs:
            self._on_first_event()
        output.plain_tokens_before = len(self._plain_tokens)
        self._outputs.append(output)

    def add_plain_token(self, branch_id: int, token: Token) -> None:
        """Add a token for which `Token.is_plain` holds."""
        if not self._plain_tokens:
            self._on_first_event()
        self._plain_tokens.append((branch_id, token.id, token.logprob, token.untraced_ms))

    def take_response(self) -> pb.GenerateResponse | None:
        """Return all that has been added since the last call, or None if nothing has."""
        if not self._outputs and not self._plain_tokens:
            return None
        response = pb.GenerateResponse(outputs=self._outputs)
        if self._plain_tokens:
            branch_ids, ids, logprobs, untraced_ms = zip(*self._plain_tokens, strict=True)
            columns = response.plain_tokens
            columns.branch_ids.extend(branch_ids)
            columns.ids.extend(ids)
            columns.logprobs.extend(logprobs)
            columns.untraced_ms.extend(untraced_ms)
        self._outputs = []
        self._plain_tokens = []
        return response


class ResponseReader:
    """Decodes a stream's responses. It keeps each open branch's trace, which plain tokens lack."""

    def __init__(self) -> None:
        self._traces: dict[int, Trace | None] = {}  # None until the branch's first token

    def open(self, branch_id: int) -> None:
        """Begin to read a branch's events. Its last event closes it."""
        self._traces[branch_id] = None

    def close(self, branch_id: int) -> None:
        """Drop all further events of a branch."""
        self._traces.pop(branch_id, None)

    def read(self, response: pb.GenerateResponse) -> Iterator[tuple[int, Token | SplitserveError]]:
        """Yield the events of open branches in the order of writing, each with its branch's id."""
        plain_tokens = self._read_plain_tokens(response.plain_tokens)
        num_read = 0
        for output in response.outputs:
            yield from filter(None, islice(plain_tokens, output.plain_tokens_before - num_read))
            num_read = output.plain_tokens_before
            if output.id in self._traces:
                yield output.id, self._read_output(output)
        yield from filter(None, plain_tokens)

    def _read_output(self, output: pb.Output) -> Token | SplitserveError:
        event = wire.decode_output(output)
        if isinstance(event, Token) and not event.finish:
            self._traces[output.id] = event.trace
        else:
            self.close(output.id)
        return event

    def _read_plain_tokens(self, columns: pb.PlainTokens) -> Iterator[tuple[int, Token] | None]:
        """Yield each plain token with its branch's id, or None if the branch is closed."""
        rows = zip(
            columns.branch_ids, columns.ids, columns.logprobs, columns.untraced_ms, strict=True
        )
        for branch_id, token_id, logprob, untraced_ms in rows:
            trace = self._traces.get(branch_id)
            yield (branch_id, Token(token_id, logprob, trace, untraced_ms)) if trace else None
