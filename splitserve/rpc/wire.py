"""Converts requests and their results to the worker protocol's messages, and back.

Several dataclasses of `splitserve.request` have the same field names as their messages, and are
converted by name.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from splitserve.errors import SplitserveError, from_grpc_status
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import (
    Embedding,
    Grammar,
    GrammarPart,
    ImageSpan,
    Pooling,
    Precedence,
    Request,
    SamplingParams,
    Score,
    Scoring,
    Source,
    ThoughtLimit,
    Token,
    Trace,
    shared_length,
)

_ERROR_END_CHARACTERS = 500  # A long error keeps this much of its start and of its end.


def encode_requests(branches: Mapping[int, Request]) -> pb.Submit:
    """Encode requests, given by branch id, as one Submit. All must share a namespace and adapter.

    Each grammar is sent once. A prompt is sent without the prefix that it shares with the first
    request's prompt.
    """
    first = next(iter(branches.values()))
    grammars = dict.fromkeys(branch.grammar for branch in branches.values() if branch.grammar)
    grammar_indexes = {grammar: index for index, grammar in enumerate(grammars)}
    submit = pb.Submit(prompt=first.prompt, namespace=first.namespace, adapter=first.adapter)
    submit.images.extend(encode_images(first.images))
    submit.grammars.extend(pb.Grammar(**asdict(grammar)) for grammar in grammars)
    for branch_id, request in branches.items():
        assert request.params
        if request.prompt is first.prompt:
            num_shared_tokens = len(request.prompt)
        else:
            num_shared_tokens = shared_length(request.prompt, first.prompt)
        # Different images may have the same tokens.
        differing = set(request.images).symmetric_difference(first.images)
        num_shared_tokens = min([num_shared_tokens, *(span.start for span in differing)])
        own_images = (span for span in request.images if span.start >= num_shared_tokens)
        submit.branches.add(
            images=encode_images(own_images),
            id=branch_id,
            output=request.output,
            params=_encode_params(request.params),
            scoring=encode_scoring(request.scoring),
            shared_tokens=num_shared_tokens,
            suffix=request.prompt[num_shared_tokens:],
            grammar=grammar_indexes[request.grammar] if request.grammar else None,
        )
    return submit


class SubmitReader:
    """Decodes a Submit's branches one at a time, since together they can be far larger than it."""

    def __init__(self, submit: pb.Submit) -> None:
        self.first_prompt = tuple(submit.prompt)
        self.first_images = decode_images(submit.images)
        self._submit = submit
        self._grammars: dict[int, Grammar] = {}  # by their indexes in the message

    def request(self, branch: pb.Branch) -> Request:
        """Return a branch's request."""
        shared_images = [span for span in self.first_images if span.start < branch.shared_tokens]
        return Request(
            prompt=self.first_prompt[: branch.shared_tokens] + tuple(branch.suffix),
            namespace=self._submit.namespace,
            params=_decode_params(branch.params),
            output=tuple(branch.output),
            grammar=self._grammar(branch.grammar) if branch.HasField("grammar") else None,
            scoring=decode_scoring(branch.scoring),
            adapter=self._submit.adapter,
            images=(*shared_images, *decode_images(branch.images)),
        )

    def _grammar(self, index: int) -> Grammar:
        if index not in self._grammars:
            self._grammars[index] = _decode_grammar(self._submit.grammars[index])
        return self._grammars[index]


def encode_images(spans: Iterable[ImageSpan]) -> list[pb.ImageSpan]:
    """Encode where a prompt has images."""
    return [pb.ImageSpan(**span._asdict()) for span in spans]


def decode_images(spans: Iterable[pb.ImageSpan]) -> tuple[ImageSpan, ...]:
    """Decode where a prompt has images."""
    return tuple(ImageSpan(**fields_of(span)) for span in spans)


def encode_sources(sources: Iterable[Source]) -> list[pb.Source]:
    """Encode sources without their tracing context, which the enclosing message carries."""
    return [
        pb.Source(
            address=source.address,
            cached_tokens=source.cached_tokens,
            lenders=encode_sources(source.prefix_sources),
            min_tokens=source.min_tokens,
        )
        for source in sources
    ]


def decode_sources(sources: Iterable[pb.Source], context: Mapping[str, str]) -> list[Source]:
    """Decode sources, and give each the tracing context that calls to it should carry."""
    return [
        Source(
            address=source.address,
            cached_tokens=source.cached_tokens if source.HasField("cached_tokens") else None,
            prefix_sources=tuple(decode_sources(source.lenders, context)),
            context=context,
            min_tokens=source.min_tokens,
        )
        for source in sources
    ]


def decode_precedence(precedence: pb.Precedence) -> Precedence:
    """Decode a request's tenant and priority. An older gateway sends neither."""
    return Precedence(tenant=precedence.tenant, priority=precedence.priority)


def encode_scoring(scoring: Scoring | None) -> pb.Scoring | None:
    """Encode which prompt logprobs are wanted. None leaves the enclosing message's field unset."""
    return pb.Scoring(**vars(scoring)) if scoring else None


def decode_scoring(scoring: pb.Scoring) -> Scoring | None:
    """Decode which prompt logprobs are wanted. Return None if the field was unset."""
    targets = tuple(scoring.targets)
    if not targets:
        return None
    return Scoring(start=scoring.start, targets=targets, top_logprobs=scoring.top_logprobs)


def encode_scores(scores: Iterable[Score]) -> list[pb.Score]:
    """Encode the logprobs of prompt tokens."""
    return list(map(_encode_score, scores))


def decode_scores(scores: Iterable[pb.Score]) -> tuple[Score, ...]:
    """Decode the logprobs of prompt tokens."""
    return tuple(map(_decode_score, scores))


class _LazyScores(Sequence[Score]):
    """A message's prompt logprobs, each decoded only when it is read. There can be millions."""

    def __init__(self, scores: Sequence[pb.Score]) -> None:
        self._scores = scores

    def __len__(self) -> int:
        return len(self._scores)

    def __iter__(self) -> Iterator[Score]:
        return map(_decode_score, self._scores)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyScores(self._scores[index])
        return _decode_score(self._scores[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)


def encode_output(branch_id: int, event: Token | SplitserveError) -> pb.Output:
    """Encode a branch's next token, or the error that ends it."""
    if isinstance(event, SplitserveError):
        return pb.Output(id=branch_id, error=_encode_error(event))
    output = pb.Output()
    output.id = branch_id
    token = output.token  # Setting fields takes half as long as passing them.
    token.id = event.id
    token.logprob = event.logprob
    token.trace.CopyFrom(pb.Trace(**vars(event.full_trace)))
    if event.finish:
        token.finish = event.finish
    if event.top:
        token.MergeFrom(pb.Token(**_encode_top(event.top)))
    for score in event.prompt_scores:  # One by one, so that no single call holds the GIL for long.
        token.prompt_scores.append(_encode_score(score))
    return output


def decode_output(output: pb.Output) -> Token | SplitserveError:
    """Decode a branch's next token, or the error that ends it. The error is not raised."""
    if output.HasField("error"):
        return _decode_error(output.error)
    token: Any = output.token  # Its `finish` is a plain string to the type checker.
    return Token(
        id=token.id,
        logprob=token.logprob,
        top=_decode_top(token),
        finish=token.finish or None,
        trace=Trace.read(token.trace),
        prompt_scores=_LazyScores(token.prompt_scores) if token.prompt_scores else (),
    )


def encode_embed_request(request: Request) -> pb.EmbedRequest:
    """Encode a request that has a `pooling`."""
    return pb.EmbedRequest(
        prompt=request.prompt,
        namespace=request.namespace,
        adapter=request.adapter,
        pooling=vars(request.pooling),
    )


def decode_embed_request(message: pb.EmbedRequest) -> Request:
    """Decode a request that has a `pooling`."""
    pooling = fields_of(message.pooling, label_tokens=tuple(message.pooling.label_tokens))
    return Request(
        prompt=tuple(message.prompt),
        namespace=message.namespace,
        params=None,
        adapter=message.adapter,
        pooling=Pooling(**pooling),
    )


def encode_embedding(result: Embedding | SplitserveError) -> pb.EmbedResponse:
    """Encode a prompt's vector, or the error that it got instead."""
    if isinstance(result, SplitserveError):
        return pb.EmbedResponse(error=_encode_error(result))
    return pb.EmbedResponse(values=result.values, trace=vars(result.trace))


def decode_embedding(response: pb.EmbedResponse) -> Embedding:
    """Decode a prompt's vector, or raise the error that it got instead."""
    if response.HasField("error"):
        raise _decode_error(response.error)
    return Embedding(values=response.values, trace=Trace.read(response.trace))


def fields_of(message: Any, **overrides: object) -> dict[str, Any]:
    """Return all of a protobuf message's fields by name, with `overrides` in place of some."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return fields | overrides


def _encode_error(error: SplitserveError) -> pb.Error:
    return pb.Error(
        grpc_status=error.grpc_status,
        message=_fit_error_text(str(error)),
        field=_fit_error_text(error.field or ""),
    )


def _decode_error(error: pb.Error) -> SplitserveError:
    return from_grpc_status(error.grpc_status, error.message, error.field or None)


def _fit_error_text(text: str) -> str:
    """Make text that may quote a request short and valid UTF-8. Each branch gets a copy of it."""
    if len(text) > 2 * _ERROR_END_CHARACTERS:
        text = f"{text[:_ERROR_END_CHARACTERS]}...{text[-_ERROR_END_CHARACTERS:]}"
    return text.encode(errors="replace").decode()


def _encode_score(score: Score) -> pb.Score:
    return pb.Score(id=score.token, logprob=score.logprob, **_encode_top(score.top))


def _decode_score(score: pb.Score) -> Score:
    return Score(token=score.id, logprob=score.logprob, top=_decode_top(score))


def _decode_grammar(grammar: pb.Grammar) -> Grammar:
    parts = tuple(GrammarPart(**fields_of(part)) for part in grammar.parts)
    return Grammar(**fields_of(grammar, parts=parts))


def _encode_params(params: SamplingParams) -> pb.Params:
    fields: dict[str, Any] = {**vars(params), "logit_bias": dict(params.logit_bias)}
    if params.allowed_tokens is not None:
        fields["allowed_tokens"] = pb.TokenList(ids=params.allowed_tokens)
    fields["banned_sequences"] = _encode_sequences(params.banned_sequences)
    if limit := params.thought_limit:
        fields["thought_limit"] = {**limit._asdict(), "endings": _encode_sequences(limit.endings)}
    return pb.Params(**fields)


def _decode_params(params: pb.Params) -> SamplingParams:
    has_allowed = params.HasField("allowed_tokens")
    has_limit = params.HasField("thought_limit")
    fields = fields_of(
        params,
        end_tokens=frozenset(params.end_tokens),
        logit_bias=tuple(sorted(params.logit_bias.items())),
        allowed_tokens=frozenset(params.allowed_tokens.ids) if has_allowed else None,
        banned_sequences=_decode_sequences(params.banned_sequences),
        thought_limit=_decode_thought_limit(params.thought_limit) if has_limit else None,
    )
    return SamplingParams(**fields)


def _decode_thought_limit(limit: pb.ThoughtLimit) -> ThoughtLimit:
    return ThoughtLimit(
        max_tokens=limit.max_tokens,
        opening=tuple(limit.opening),
        closing=tuple(limit.closing),
        endings=_decode_sequences(limit.endings),
    )


def _encode_sequences(sequences: Iterable[tuple[int, ...]]) -> list[pb.TokenList]:
    return [pb.TokenList(ids=sequence) for sequence in sequences]


def _decode_sequences(sequences: Iterable[pb.TokenList]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sequence.ids) for sequence in sequences)


def _encode_top(top: tuple[tuple[int, float], ...]) -> dict[str, Any]:
    """Return the two fields in which a Token or a Score lists the likeliest tokens."""
    if not top:
        return {}
    token_ids, logprobs = zip(*top, strict=True)
    return {"top_ids": token_ids, "top_logprobs": logprobs}


def _decode_top(message: pb.Token | pb.Score) -> tuple[tuple[int, float], ...]:
    if not message.top_ids:
        return ()
    return tuple(zip(message.top_ids, message.top_logprobs, strict=True))
