"""Requests and their results, to and from the worker protocol."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from splitserve.errors import SplitserveError, from_grpc_status
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import (
    Grammar,
    GrammarPart,
    Request,
    SamplingParams,
    Score,
    Scoring,
    Source,
    Token,
    Trace,
    shared_length,
)


def encode_requests(branches: Mapping[int, Request]) -> pb.Submit:
    """The branches, by id, have one namespace and adapter. What they share is sent once."""
    first = next(iter(branches.values()))
    grammars = list(dict.fromkeys(own.grammar for own in branches.values() if own.grammar))
    submit = pb.Submit(prompt=first.prompt, namespace=first.namespace, adapter=first.adapter)
    submit.grammars.extend(pb.Grammar(**asdict(grammar)) for grammar in grammars)
    for branch_id, request in branches.items():
        assert request.params
        fields: Any = {**vars(request.params), "logit_bias": dict(request.params.logit_bias)}
        prompt = request.prompt
        shared = len(prompt) if prompt is first.prompt else shared_length(prompt, first.prompt)
        submit.branches.add(
            id=branch_id,
            output=request.output,
            params=pb.Params(**fields),
            scoring=encode_scoring(request.scoring),
            shared_tokens=shared,
            suffix=prompt[shared:],
            grammar=grammars.index(request.grammar) if request.grammar else None,
        )
    return submit


def decode_requests(submit: pb.Submit) -> dict[int, Request]:
    prompt, grammars = tuple(submit.prompt), list(map(_decode_grammar, submit.grammars))
    return {
        branch.id: Request(
            prompt[: branch.shared_tokens] + tuple(branch.suffix),
            submit.namespace,
            _decode_params(branch.params),
            tuple(branch.output),
            grammars[branch.grammar] if branch.HasField("grammar") else None,
            decode_scoring(branch.scoring),
            submit.adapter,
        )
        for branch in submit.branches
    }


def encode_sources(sources: Iterable[Source]) -> list[pb.Source]:
    return [
        pb.Source(
            address=s.address, cached_tokens=s.cached_tokens, lenders=encode_sources(s.lenders)
        )
        for s in sources
    ]


def decode_sources(sources: Iterable[pb.Source], context: Mapping[str, str]) -> list[Source]:
    return [
        Source(
            source.address,
            source.cached_tokens if source.HasField("cached_tokens") else None,
            tuple(decode_sources(source.lenders, context)),
            context,
        )
        for source in sources
    ]


def encode_scoring(scoring: Scoring | None) -> pb.Scoring | None:
    return pb.Scoring(**vars(scoring)) if scoring else None


def decode_scoring(scoring: pb.Scoring) -> Scoring | None:
    targets = tuple(scoring.targets)
    return Scoring(scoring.start, targets, scoring.top_logprobs) if targets else None


def encode_scores(scores: Iterable[Score]) -> list[pb.Score]:
    return [pb.Score(id=each.token, logprob=each.logprob, **_top(each.top)) for each in scores]


def decode_scores(scores: Iterable[pb.Score]) -> tuple[Score, ...]:
    return tuple(map(_decode_score, scores))


def encode_output(branch_id: int, event: Token | SplitserveError) -> pb.Output:
    if isinstance(event, SplitserveError):
        error = pb.Error(grpc_status=event.grpc_status, message=str(event), field=event.field)
        return pb.Output(id=branch_id, error=error)
    token = pb.Token(
        id=event.id,
        logprob=event.logprob,
        finish=event.finish,
        trace=pb.Trace(**vars(event.trace)),
        prompt_scores=encode_scores(event.prompt_scores),
        **_top(event.top),
    )
    return pb.Output(id=branch_id, token=token)


def decode_output(output: pb.Output) -> Token | SplitserveError:
    if output.HasField("error"):
        error = output.error
        return from_grpc_status(error.grpc_status, error.message, error.field or None)
    token: Any = output.token
    scores = decode_scores(token.prompt_scores) if token.prompt_scores else ()
    return Token(*_decode_score(token), token.finish or None, Trace.read(token.trace), scores)


def fields_of(message: Any, **instead: object) -> dict[str, Any]:
    return {f.name: getattr(message, f.name) for f in message.DESCRIPTOR.fields} | instead


def _decode_grammar(grammar: pb.Grammar) -> Grammar:
    parts = tuple(GrammarPart(**fields_of(part)) for part in grammar.parts)
    return Grammar(**fields_of(grammar, parts=parts))


def _decode_params(params: pb.Params) -> SamplingParams:
    ends, bias = frozenset(params.end_tokens), tuple(sorted(params.logit_bias.items()))
    return SamplingParams(**fields_of(params, end_tokens=ends, logit_bias=bias))


def _top(top: tuple[tuple[int, float], ...]) -> dict[str, Any]:
    return dict(zip(("top_ids", "top_logprobs"), zip(*top, strict=True), strict=False))


def _decode_score(score: Any) -> Score:
    top = tuple(zip(score.top_ids, score.top_logprobs, strict=True)) if score.top_ids else ()
    return Score(score.id, score.logprob, top)
