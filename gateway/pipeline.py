"""The one path behind every API: prompts and options go in, and the chunks of a reply come out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TypeAlias

from splitserve.errors import DeadlineError, NotFoundError
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.failover import Dispatcher
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.postprocess.choice import OutputProcessor
from splitserve.gateway.preprocess.executor import run_in_thread
from splitserve.gateway.preprocess.preprocessor import Preprocessor, PromptInput, TokenizedPrompt
from splitserve.gateway.schema.base import invalid
from splitserve.observability import tracing
from splitserve.reply import Chunk
from splitserve.request import MAX_CHOICES, Request, Retention, shared_length

UNREAD_SECONDS = 300.0  # how long a finished reply waits for a client that has stopped reading

_ReplyQueue = asyncio.Queue[Chunk | Exception | None]  # None ends the reply.
_Emit: TypeAlias = Callable[[Chunk], None]
# Prompts that go to the same worker, each under the index of its first choice.
_PromptGroup: TypeAlias = dict[int, TokenizedPrompt]


@dataclass(frozen=True, kw_only=True)
class GenerationJob:
    """The prompts and options of one API call, in the form that the pipeline takes."""

    inputs: Sequence[PromptInput]
    shares_prefix: bool = False  # The prompts have a common prefix, and all go to one worker.
    retention: Retention | None = None
    on_tokenized: Callable[[list[TokenizedPrompt]], object] = lambda prompts: None

    @property
    def first_choices(self) -> list[int]:
        """Return the index of each prompt's first choice.

        Choices are numbered over the whole job, and each prompt has `n` consecutive numbers.
        """
        return [0, *accumulate(item.options.n for item in self.inputs[:-1])]


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Admits, preprocesses, dispatches and postprocesses jobs. It is all that an API needs."""

    model_name: str
    preprocessor: Preprocessor
    fleet: Fleet
    capacity: Capacity
    metrics: Metrics
    request_timeout: float | None
    open_replies: set[_ReplyQueue] = field(default_factory=set)  # Draining waits for these.

    @property
    def ready(self) -> bool:
        """Return whether a new request would be served."""
        return self.fleet.ready and not self.capacity.draining

    @property
    def max_model_len(self) -> int | None:
        """Return the limit on a prompt and its completion, or None while no worker is ready."""
        return self.fleet.max_length if self.fleet.ready else None

    def resolve_adapter(self, model: str | None) -> str:
        """Return the digest of the LoRA adapter that a `model` field names, or "" for no adapter.

        Raise `NotFoundError` if the name is neither the base model's nor an adapter's.
        """
        if not model or model in ("default", self.model_name):
            return ""
        adapters = self.fleet.adapters.current()
        # SGLang writes an adapter as MODEL:NAME.
        for name in (model, model.removeprefix(f"{self.model_name}:")):
            if name in adapters:
                return adapters[name].digest
        others = " or an adapter that /v1/models lists" if adapters else ""
        message = f"the model {model!r:.200} is not served here: use {self.model_name!r}{others}"
        raise NotFoundError(message, "model")

    async def generate(
        self, job: GenerationJob, trace_context: tracing.Context, deadline: Deadline
    ) -> AsyncGenerator[Chunk]:
        """Run a job, and yield the chunks of all its choices. Closing the generator cancels it.

        Any refusal is raised before the first chunk. The job runs in a task that does not wait for
        its reader, so a slow client holds no worker and no place in a queue.
        """
        queue = _ReplyQueue()
        task = asyncio.create_task(self._produce(queue, job, trace_context, deadline))
        self.open_replies.add(queue)
        try:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self.open_replies.discard(queue)
            task.cancel()

    async def _produce(
        self,
        queue: _ReplyQueue,
        job: GenerationJob,
        trace_context: tracing.Context,
        deadline: Deadline,
    ) -> None:
        """Put a job's chunks in the queue, and then its end or its error."""
        try:
            with (
                tracing.span("gateway", trace_context) as span_context,
                self.metrics.track_request(deadline) as observer,
            ):
                first_choices = set(job.first_choices)

                def emit(chunk: Chunk) -> None:
                    observer.observe(chunk, counts_prompt=chunk.choice in first_choices)
                    queue.put_nowait(chunk)

                async with deadline.enforced():
                    await self._run_job(
                        job, trace_context=span_context, deadline=deadline, emit=emit
                    )
            queue.put_nowait(None)
        except Exception as error:
            queue.put_nowait(error)
        # A reader that reaches the end cancels this task. Free the chunks of one that never does.
        await asyncio.sleep(UNREAD_SECONDS)
        while not queue.empty():
            queue.get_nowait()
        queue.put_nowait(DeadlineError(f"the reply was not read for {UNREAD_SECONDS:g} s"))

    async def _run_job(
        self, job: GenerationJob, *, trace_context: tracing.Context, deadline: Deadline, emit: _Emit
    ) -> None:
        """Admit a job, tokenize its prompts, and run them all at once. One error ends them all."""
        inputs = self._with_adapters(job.inputs)
        num_choices = sum(item.options.n for item in inputs)
        if num_choices > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times n are more than {MAX_CHOICES}")
        with self.capacity.admit_choices(num_choices), ExitStack() as stack:
            self.capacity.check_tokens()  # If the queue is full already, spend nothing on the job.
            preprocess = partial(self.preprocessor.preprocess_all, inputs, self.fleet.max_length)
            prompts = await run_in_thread(preprocess, [item.prompt for item in inputs])
            job.on_tokenized(prompts)
            groups = _group_prompts(job, prompts)
            dequeues = self._queue_tokens(groups, stack)
            try:
                async with asyncio.TaskGroup() as tasks:
                    for group, dequeue in zip(groups, dequeues, strict=True):
                        call = CallContext(
                            trace_context=trace_context,
                            deadline=deadline,
                            open_ended=_is_open_ended(group),
                            retention=job.retention,
                        )
                        tasks.create_task(self._run_group(group, call, dequeue=dequeue, emit=emit))
                        await asyncio.sleep(0)  # Relay other requests' tokens during a long list.
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _with_adapters(self, inputs: Sequence[PromptInput]) -> list[PromptInput]:
        """Return the inputs, each with the digest of the adapter that its options name."""
        models = {item.options.model for item in inputs}
        digests = {model: self.resolve_adapter(model) for model in models}
        return [item._replace(adapter=digests[item.options.model]) for item in inputs]

    def _queue_tokens(
        self, groups: list[_PromptGroup], stack: ExitStack
    ) -> list[Callable[[], None]]:
        """Count each group's prompt tokens against the gateway's limit on queued tokens.

        Return a function for each group that stops counting its tokens, and is safe to call twice.
        Closing `stack` stops the counting for all groups.
        """
        lengths = [_num_distinct_tokens(group) for group in groups]
        self.capacity.check_tokens(sum(lengths))
        dequeues: list[Callable[[], None]] = []
        for length in lengths:
            group_stack = stack.enter_context(ExitStack())
            group_stack.enter_context(self.capacity.queue_tokens(length))
            dequeues.append(group_stack.close)
        return dequeues

    async def _run_group(
        self, group: _PromptGroup, call: CallContext, *, dequeue: Callable[[], None], emit: _Emit
    ) -> None:
        """Run the choices of a group of prompts on one worker, and emit chunks as tokens come."""
        unfinished: dict[int, Request] = {}
        processors: dict[int, OutputProcessor] = {}
        for first_choice, prompt in group.items():
            processor = OutputProcessor(prompt, first_choice)
            for choice, request in enumerate(prompt.requests, first_choice):
                unfinished[choice] = request
                processors[choice] = processor
        dispatcher = Dispatcher(unfinished, call=call, fleet=self.fleet, metrics=self.metrics)
        async with aclosing(dispatcher.generate()) as stream:
            async for new_tokens in stream:
                dequeue()
                for choice, tokens in new_tokens.items():
                    chunks, finished = await processors[choice].process(choice, tokens)
                    if finished:
                        del unfinished[choice]  # This cancels it, if the worker has not ended it.
                    for chunk in chunks:
                        emit(chunk)


def _group_prompts(job: GenerationJob, prompts: list[TokenizedPrompt]) -> list[_PromptGroup]:
    """Return one group of all the prompts if they share a prefix, or else a group for each."""
    by_first_choice = dict(zip(job.first_choices, prompts, strict=True))
    if job.shares_prefix:
        return [by_first_choice]
    return [{first_choice: prompt} for first_choice, prompt in by_first_choice.items()]


def _is_open_ended(group: _PromptGroup) -> bool:
    return all(prompt.options.max_tokens is None for prompt in group.values())


def _num_distinct_tokens(group: _PromptGroup) -> int:
    """Count a group's prompt tokens, leaving out what later prompts share with the first."""
    first, *others = (prompt.requests[0].prompt for prompt in group.values())
    return len(first) + sum(len(other) - shared_length(first, other) for other in others)
