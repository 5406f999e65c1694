"""The one path behind every API: prompts and options go in, and the chunks of a reply come out."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from splitserve.errors import DeadlineError, InvalidRequestError, NotFoundError
from splitserve.gateway import budget
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.capacity import Capacity, Claim
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.failover import Dispatcher
from splitserve.gateway.images.loader import ImageLoader
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.preprocess.image_tokens import Images
from splitserve.gateway.preprocess.preprocessor import Preprocessor, PromptInput, TokenizedPrompt
from splitserve.gateway.preprocess.prompt_images import load_images
from splitserve.gateway.preprocess.prompts import Prompt
from splitserve.gateway.prompt_group import PromptGroup, group_prompts
from splitserve.gateway.reply_queue import ReplyQueue
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.tenants import current_tenant
from splitserve.observability import tracing
from splitserve.reply import Chunk
from splitserve.request import MAX_CHOICES, Precedence, Retention

UNREAD_SECONDS = 300.0  # how long a finished reply waits for a client that has stopped reading
# A job's prompts that have been sent to workers, and have no output yet, take about this much.
_WINDOW_BYTES = 4 << 20
_MIN_WINDOW_GROUPS = 4
_MEMORY_PER_SENT_BYTE = 6  # for the message, the hashes of its pages and the router's records
# What dialects add to a request's id, to make a reply's.
_REPLY_PREFIX = re.compile(r"^(cmpl-|chatcmpl-|resp_|msg_)")
_CHOICE_SUFFIX = re.compile(r"-\d+$")

_Emit: TypeAlias = Callable[[Chunk], None]


@dataclass(frozen=True, kw_only=True)
class GenerationJob:
    """The prompts and options of one API call, in the form that the pipeline takes."""

    inputs: Sequence[PromptInput]
    shares_prefix: bool = False  # The prompts have a common prefix, and all go to one worker.
    retention: Retention | None = None
    name: object = None  # what the caller calls it, for `Pipeline.abort`
    on_tokenized: Callable[[list[TokenizedPrompt]], object] = lambda prompts: None

    @property
    def first_choices(self) -> list[int]:
        """Return the index of each prompt's first choice.

        Choices are numbered over the whole job, and each prompt has `n` consecutive numbers.
        """
        return [0, *accumulate(item.options.n for item in self.inputs[:-1])]


class _OpenReply(NamedTuple):
    """A job whose reply has yet to be read to its end."""

    task: asyncio.Task[None]
    name: object
    request_id: str

    def is_called(self, name: str) -> bool:
        """Return whether `name` is its caller's for it, its request's id, or its reply's."""
        if name == self.name or (isinstance(self.name, list) and name in self.name):
            return True
        bare_name = _REPLY_PREFIX.sub("", name)
        return self.request_id in (name, bare_name, _CHOICE_SUFFIX.sub("", bare_name))


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Admits, preprocesses, dispatches and postprocesses jobs. It is all that an API needs."""

    model_name: str
    model_aliases: tuple[str, ...] = ()
    preprocessor: Preprocessor
    images: ImageLoader
    fleet: Fleet
    capacity: Capacity
    metrics: Metrics
    request_timeout: float | None
    low_priority_first: bool = False
    # Draining waits for these.
    open_replies: dict[ReplyQueue, _OpenReply] = field(default_factory=dict)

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
        if not model or model in ("default", self.model_name, *self.model_aliases):
            return ""
        adapters = self.fleet.adapters.current()
        if name := self.adapter_name(model):
            return adapters[name].digest
        others = " or an adapter that /v1/models lists" if adapters else ""
        message = f"the model {model[:200]!r} is not served here: use {self.model_name!r}{others}"
        raise NotFoundError(message, "model", code="model_not_found")

    def adapter_name(self, model: str | None) -> str:
        """Return the name of the loaded adapter that a `model` field stands for, or else ""."""
        if not model or model in ("default", self.model_name, *self.model_aliases):
            return ""
        adapters = self.fleet.adapters.current()
        names = model, model.removeprefix(f"{self.model_name}:")  # SGLang writes MODEL:NAME.
        return next((name for name in names if name in adapters), "")

    def served_name(self, model: str | None) -> str:
        """Return the name that a reply gives for the `model` of its request."""
        return model if model and model != "default" else self.model_name

    def precedence(self, priority: int) -> Precedence:
        """Return the precedence of the current request, given its `priority` field."""
        sign = -1 if self.low_priority_first else 1
        return Precedence(current_tenant.get().name, sign * priority)

    async def tokenize(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        """Return a prompt's token ids. `add_special_tokens` applies only to plain text."""
        images = await load_images(self.images, [(prompt, None)], max_length=None)
        tokenize = partial(self.preprocessor.tokenize, add_special_tokens=add_special_tokens)
        return await budget.run_in_thread(partial(tokenize, prompt, images=images))

    def abort(self, name: str | None) -> int:
        """End the jobs that are called `name`, or with None all of them. Return how many."""
        aborted = {
            queue: reply
            for queue, reply in self.open_replies.items()
            if name is None or reply.is_called(name)
        }
        for queue, reply in aborted.items():
            reply.task.cancel()
            # Clients would send it again after any status of 500 or more.
            queue.end(InvalidRequestError("an operator has aborted the request", code="aborted"))
        return len(aborted)

    async def generate(
        self, job: GenerationJob, trace_context: tracing.Context, deadline: Deadline
    ) -> AsyncGenerator[Chunk]:
        """Run a job, and yield the chunks of all its choices. Closing the generator cancels it.

        Any refusal is raised before the first chunk. The job runs in a task that does not wait for
        its reader, so a slow client holds no worker and no place in a queue.
        """
        queue = ReplyQueue()
        task = asyncio.create_task(self._produce(queue, job, trace_context, deadline))
        request_id = trace_context.get(tracing.REQUEST_ID, "")
        self.open_replies[queue] = _OpenReply(task, job.name, request_id)
        try:
            async with aclosing(queue.read()) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            del self.open_replies[queue]
            task.cancel()

    async def _produce(
        self,
        queue: ReplyQueue,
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
                observer.adapter = self.adapter_name(job.inputs[0].options.model)

                def emit(chunk: Chunk) -> None:
                    observer.observe(chunk, counts_prompt=chunk.choice in first_choices)
                    queue.put(chunk)

                async with deadline.enforced():
                    await self._run_job(
                        job, trace_context=span_context, deadline=deadline, emit=emit
                    )
            queue.end()
        except Exception as error:
            queue.end(error)
        # A reader that reaches the end cancels this task. Free the chunks of one that never does.
        await asyncio.sleep(UNREAD_SECONDS)
        queue.clear()
        queue.end(DeadlineError(f"the reply was not read for {UNREAD_SECONDS:g} s"))

    async def _run_job(
        self, job: GenerationJob, *, trace_context: tracing.Context, deadline: Deadline, emit: _Emit
    ) -> None:
        """Admit a job, tokenize its prompts, and run them all at once. One error ends them all."""
        inputs = self._with_adapters(job.inputs)
        num_choices = sum(item.options.n for item in inputs)
        if num_choices > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times n are more than {MAX_CHOICES}")
        with self.capacity.admit(num_choices) as claim, ExitStack() as stack:
            for digest in {item.adapter for item in inputs}:
                stack.enter_context(self.fleet.adapter_retention.retaining(digest))
            max_length = self.fleet.max_length
            prompts = [(item.prompt, item.options.cache_salt) for item in inputs]
            is_cut = any(item.options.truncate_prompt_tokens for item in inputs)
            images = await load_images(self.images, prompts, None if is_cut else max_length)
            stack.enter_context(
                self.fleet.pixels.offering(self.images.tile_readers(images.values()))
            )
            preprocess = partial(self._preprocess, job, inputs, max_length, images)
            groups = await budget.run_in_thread(preprocess)
            self.capacity.queue_tokens(claim, sum(group.num_tokens for group in groups))
            call = CallContext(
                trace_context=trace_context,
                deadline=deadline,
                open_ended=False,
                retention=job.retention,
                job_id=secrets.randbits(64),
                precedence=self.precedence(inputs[0].options.priority),
                backlog_share=self.capacity.backlog_share(claim),
            )
            try:
                await self._run_groups(groups, call, claim=claim, emit=emit)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _with_adapters(self, inputs: Sequence[PromptInput]) -> list[PromptInput]:
        """Return the inputs, each with its tenant and the digest of the adapter that it names."""
        models = {item.options.model for item in inputs}
        digests = {model: self.resolve_adapter(model) for model in models}
        owner = current_tenant.get().cache_owner
        return [
            item._replace(adapter=digests[item.options.model], cache_owner=owner) for item in inputs
        ]

    def _preprocess(
        self, job: GenerationJob, inputs: Sequence[PromptInput], max_length: int, images: Images
    ) -> list[PromptGroup]:
        prompts = self.preprocessor.preprocess_all(inputs, max_length, images)
        job.on_tokenized(prompts)
        by_first_choice = dict(zip(job.first_choices, prompts, strict=True))
        return group_prompts(by_first_choice, share_prefix=job.shares_prefix)

    async def _run_groups(
        self, groups: list[PromptGroup], call: CallContext, *, claim: Claim, emit: _Emit
    ) -> None:
        """Run a job's groups side by side. A long list is sent a window at a time."""
        largest_bytes = max(group.submit_bytes for group in groups)
        window_size = min(len(groups), max(_MIN_WINDOW_GROUPS, _WINDOW_BYTES // largest_bytes))
        budget.charge(window_size * largest_bytes * _MEMORY_PER_SENT_BYTE, "its prompts in flight")
        window = asyncio.Semaphore(window_size)
        async with asyncio.TaskGroup() as tasks:
            for group in groups:
                await window.acquire()
                until_output = ExitStack()
                until_output.callback(window.release)
                until_output.callback(self.capacity.dequeue_tokens, claim, group.num_tokens)
                tasks.create_task(
                    self._run_group(group, call, on_output=until_output.close, emit=emit)
                )
                await asyncio.sleep(0)  # Relay other requests' tokens during a long list.

    async def _run_group(
        self, group: PromptGroup, call: CallContext, *, on_output: Callable[[], None], emit: _Emit
    ) -> None:
        """Run a group's choices on one worker, and emit chunks as their tokens come."""
        call = replace(call, open_ended=group.is_open_ended)
        dispatcher = Dispatcher(group.unfinished, call=call, fleet=self.fleet, metrics=self.metrics)
        async with aclosing(dispatcher.generate()) as stream:
            async for new_tokens in stream:
                on_output()
                for chunk in await group.process(new_tokens):
                    emit(chunk)
