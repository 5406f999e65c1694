"""The one path behind every API that embeds or reranks. It shares the pipeline's limits."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitserve.common import page_hash
from splitserve.config import GatewayConfig
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.gateway import budget
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.capacity import Claim
from splitserve.gateway.chat.sources import read_template_file
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.embedding.dispatch import dispatch
from splitserve.gateway.embedding.inputs import InputReader, Prompts
from splitserve.gateway.embedding.options import EmbedOptions, PoolingOptions, RerankOptions
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.tenants import current_tenant
from splitserve.models.spec import ModelSpec
from splitserve.observability import tracing
from splitserve.pretrained.overrides import read_config
from splitserve.pretrained.pooling import read_pooling_config
from splitserve.reply import Chunk, Finish
from splitserve.request import Embedding, Request

logger = logging.getLogger(__name__)

# A call's prompts are sent a window at a time, which is smaller if they are long.
_MAX_WINDOW_PROMPTS = 256
_MIN_WINDOW_PROMPTS = 4
_WINDOW_TOKENS = 1 << 20
_BYTES_PER_SENT_TOKEN = 24  # for the message, the hashes of its pages and the router's records
_BYTES_PER_SENT_PROMPT = 16 << 10  # for its task and its gRPC call
_BYTES_PER_VALUE = 8  # as it comes from the worker, and once it has been normalized
_MIN_NORM = 1e-12
_KINDS = {"embed": "an embedding model", "rerank": "a reranker"}


class Usage(NamedTuple):
    """The tokens of all of a call's prompts."""

    prompt_tokens: int
    cached_tokens: int


class Ranked(NamedTuple):
    """A document's place in the request, and its relevance from 0 to 1."""

    document: int
    score: float


class Embedder:
    """Serves an embedding model or a reranker. For any other model, it refuses every call."""

    def __init__(
        self, pipeline: Pipeline, reader: InputReader | None, *, width: int, problem: str = ""
    ) -> None:
        """`width` is the model's hidden size. `problem` says why there is no `reader`."""
        self._pipeline = pipeline
        self._reader = reader
        self._width = width
        self._problem = problem

    @classmethod
    def load(cls, pipeline: Pipeline, config: GatewayConfig, folder: Path, spec: ModelSpec) -> Self:
        """Read what the checkpoint in a folder declares.

        What is not implemented is logged and not raised, since the model may still generate.
        """
        build = partial(cls, pipeline, width=spec.hidden_size)
        try:
            declared = read_pooling_config(folder, read_config(folder, config.hf_overrides))
            if not declared:
                return build(None, problem="its checkpoint declares no pooling")
            if config.chat_template and declared.task == "rerank":  # It must not go unused.
                message_format = declared.message_format or "flat"
                declared = replace(declared, message_format=message_format, has_qwen3_prompt=False)
            source = _template_source(pipeline, config)
            return build(InputReader(declared, pipeline.preprocessor, source))
        except StartupError as error:
            logger.warning("the model can neither embed nor rerank: %s", error)
            return build(None, problem=str(error))

    async def embed(
        self, options: EmbedOptions, trace_context: tracing.Context, deadline: Deadline
    ) -> tuple[list[NDArray[np.float32]], Usage]:
        """Return a vector for each input."""
        num_inputs = len(options.inputs)
        with self._pipeline.metrics.track_refusals():
            reader = self._reader_for("embed")
            dimensions = options.dimensions or reader.config.dimensions
            if options.dimensions and options.dimensions > self._width:
                raise invalid("dimensions", f"must be at most {self._width} for this model")
            budget.charge(num_inputs * self._width * _BYTES_PER_VALUE, "its vectors")
        read = partial(reader.read_embed, options)
        results, usage = await self._run(options, num_inputs, read, trace_context, deadline)
        finish = partial(_to_vector, dimensions=dimensions, normalize=reader.config.normalize)
        return await budget.run_in_thread(lambda: list(map(finish, results))), usage

    async def rerank(
        self, options: RerankOptions, trace_context: tracing.Context, deadline: Deadline
    ) -> tuple[list[Ranked], Usage]:
        """Return the `top_n` documents, with the most relevant first."""
        with self._pipeline.metrics.track_refusals():
            read = partial(self._reader_for("rerank").read_rerank, options)
        num_documents = len(options.documents)
        results, usage = await self._run(options, num_documents, read, trace_context, deadline)
        log_odds = np.array(list(map(_to_log_odds, results)))
        scores = np.exp(-np.logaddexp(0, -log_odds))  # the sigmoid, with no overflow
        order = np.argsort(-log_odds, kind="stable")[: options.top_n or None].tolist()
        return [Ranked(index, float(scores[index])) for index in order], usage

    def _reader_for(self, task: str) -> InputReader:
        reader = self._reader
        if reader and reader.config.task == task:
            return reader
        reason = f"it is {_KINDS[reader.config.task]}" if reader else self._problem
        raise InvalidRequestError(f"this model cannot {task}: {reason}", "model")

    async def _run(
        self,
        options: PoolingOptions,
        num_prompts: int,
        read: Callable[[int], Prompts],
        trace_context: tracing.Context,
        deadline: Deadline,
    ) -> tuple[list[Embedding], Usage]:
        """Run a call within its deadline, and record it. `read` takes the limit on a prompt."""
        with (
            tracing.span("gateway", trace_context) as span_context,
            self._pipeline.metrics.track_request(deadline) as observer,
        ):
            observer.adapter = self._pipeline.adapter_name(options.model)
            call = CallContext(
                trace_context=span_context,
                deadline=deadline,
                open_ended=False,
                job_id=secrets.randbits(64),
                precedence=self._pipeline.precedence(options.priority),
            )
            async with deadline.enforced():
                results = await self._admit_and_run(options, num_prompts, read, call)
            traces = [result.trace for result in results]
            for trace in traces:
                finish = Finish("stop", trace.cached + trace.computed, 0, trace)
                observer.observe(Chunk(finish=finish), counts_prompt=True)
        counts = observer.token_counts
        return results, Usage(counts["prompt_tokens"], counts["cached_tokens"])

    async def _admit_and_run(
        self,
        options: PoolingOptions,
        num_prompts: int,
        read: Callable[[int], Prompts],
        call: CallContext,
    ) -> list[Embedding]:
        pipeline = self._pipeline
        adapter = pipeline.resolve_adapter(options.model)
        namespace = page_hash.namespace(
            options.cache_salt, adapter, current_tenant.get().cache_owner
        )
        with (
            pipeline.capacity.admit(num_prompts) as claim,
            pipeline.fleet.adapter_retention.retaining(adapter),
        ):
            prompts = await budget.run_in_thread(partial(read, pipeline.fleet.max_length))
            pipeline.capacity.queue_tokens(claim, sum(map(len, prompts.token_ids)))
            requests = [
                Request(prompt, namespace, params=None, adapter=adapter, pooling=prompts.pooling)
                for prompt in prompts.token_ids
            ]
            try:
                return await self._run_requests(requests, call, claim)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _run_requests(
        self, requests: list[Request], call: CallContext, claim: Claim
    ) -> list[Embedding]:
        """Run requests side by side, a window at a time. One error ends them all."""
        pipeline = self._pipeline
        longest = max(len(request.prompt) for request in requests)
        window_size = max(_MIN_WINDOW_PROMPTS, _WINDOW_TOKENS // longest)
        window_size = min(window_size, _MAX_WINDOW_PROMPTS, len(requests))
        bytes_per_prompt = _BYTES_PER_SENT_PROMPT + _BYTES_PER_SENT_TOKEN * longest
        budget.charge(window_size * bytes_per_prompt, "its prompts in flight")
        unsent = enumerate(requests)
        results: dict[int, Embedding] = {}

        async def send_in_turn() -> None:
            for index, request in unsent:
                results[index] = await dispatch(
                    request, call=call, fleet=pipeline.fleet, metrics=pipeline.metrics
                )
                pipeline.capacity.dequeue_tokens(claim, len(request.prompt))

        async with asyncio.TaskGroup() as tasks:
            for _ in range(window_size):
                tasks.create_task(send_in_turn())
        return [results[index] for index in range(len(requests))]


def _template_source(pipeline: Pipeline, config: GatewayConfig) -> str:
    """Return the chat template in --chat-template, or else the tokenizer's, or else ""."""
    source = getattr(pipeline.preprocessor.tokenizer.pretrained, "chat_template", None)
    if config.chat_template:
        source = read_template_file(config.chat_template)
    return str(source.get("default", "") if isinstance(source, dict) else source or "")


def _to_vector(result: Embedding, dimensions: int | None, normalize: bool) -> NDArray[np.float32]:
    """Cut a vector to its first `dimensions`, and only then normalize it."""
    budget.checkpoint()
    vector = np.frombuffer(result.values, "<f4")[:dimensions].astype(np.float64)
    if normalize:
        vector /= max(_MIN_NORM, np.sqrt(np.square(vector).sum()))
    return vector.astype("<f4")


def _to_log_odds(result: Embedding) -> float:
    """Return a reranker's score, or else its logit for "yes" less any for "no"."""
    first, *others = np.frombuffer(result.values, "<f4").tolist()
    return float(first - sum(others))
