"""The `@function` decorator, and the ways to run the program that it makes."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, overload

from splitserve.errors import SplitserveError
from splitserve.lang import ordering
from splitserve.lang.backend import Backend, Session, resolve_backend
from splitserve.lang.execution import Execution
from splitserve.lang.expressions import SamplingOptions, normalize_options
from splitserve.lang.state import ProgramState
from splitserve.observability import progress

_SAMPLING_DEFAULTS = {"max_tokens": 128, "temperature": 1.0}  # SGLang's, not the model's
_SESSION_DEFAULTS: dict[str, Any] = {"retention_seconds": 120.0, "cache_salt": None, "model": None}
_DEFAULT_CONCURRENCY = 64
_Row = Mapping[str, Any] | Sequence[Any]
_streaming_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


class Function:
    """A program, which can be run once or for a batch, blocking or with asyncio.

    A keyword such as `temperature` is an option of the run, unless the program's function has a
    parameter of that name. All other keywords go to the function.
    """

    def __init__(self, func: Callable[..., Any], num_api_spec_tokens: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self._num_api_spec_tokens = num_api_spec_tokens
        self._signature = inspect.signature(func)
        self._bound: dict[str, Any] = {}  # the arguments that `bind` has fixed
        self._is_async = inspect.iscoroutinefunction(func)
        if not self._signature.parameters:
            raise TypeError("a program's first parameter is its state, s")

    def bind(self, **arguments: Any) -> "Function":
        """Return a copy of the program with some of its arguments fixed."""
        self._signature.bind_partial(None, **arguments)
        bound = Function(self.func, self._num_api_spec_tokens)
        bound._bound = self._bound | arguments
        return bound

    def run(
        self, *args: Any, backend: Backend | None = None, stream: bool = False, **keywords: Any
    ) -> ProgramState:
        """Run the program, and return its state. Its calls may still be running.

        This returns when the program's function has returned, or at once with `stream`.
        """
        arguments, start = self._prepare(backend, keywords)
        bound = self._bind(args, arguments)
        execution = start()
        if stream:
            threading.Thread(
                target=self._call_quietly, args=(execution, bound), daemon=True
            ).start()
        else:
            self._call(execution, bound)
        return _outside_state(execution)

    __call__ = run

    async def run_async(
        self, *args: Any, backend: Backend | None = None, stream: bool = False, **keywords: Any
    ) -> ProgramState:
        """Run the program, and return its state when all calls end, or at once with `stream`.

        Cancelling the task cancels the calls.
        """
        if stream and not self._is_async:
            return self.run(*args, backend=backend, stream=True, **keywords)
        arguments, start = self._prepare(backend, keywords)
        bound = self._bind(args, arguments)
        execution = start()
        if stream:
            execution.loop_thread = threading.current_thread()
            task = asyncio.create_task(self._finish_quietly(execution, bound))
            _streaming_tasks.add(task)
            task.add_done_callback(functools.partial(_forget_task, execution))
        else:
            await self._finish(execution, bound)
        return _outside_state(execution)

    def run_batch(
        self,
        batch_kwargs: Sequence[_Row],
        *,
        backend: Backend | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        generator_style: bool = False,
        **options: Any,
    ) -> Any:
        """Run the program for each row of arguments, and return the states in the rows' order.

        A row that fails has the error in its state, and does not stop the others.
        """
        rows, start = self._prepare_batch(batch_kwargs, backend, options)
        states = self._run_rows(
            rows, start, concurrency=_concurrency(num_threads), progress_bar=progress_bar
        )
        return states if generator_style else list(states)

    async def run_batch_async(
        self,
        batch_kwargs: Sequence[_Row],
        *,
        backend: Backend | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        **options: Any,
    ) -> list[ProgramState]:
        """Do what `run_batch` does, on the event loop."""
        rows, start = self._prepare_batch(batch_kwargs, backend, options)
        waiting = iter(_run_order(rows))  # shared by all the tasks
        states: dict[int, ProgramState] = {}

        async def work(advance: Callable[[], None]) -> None:
            for index in waiting:
                execution = start()
                states[index] = _outside_state(execution)
                await self._finish_quietly(execution, rows[index])
                advance()

        with progress.counting("programs", len(rows), shown=progress_bar) as advance:
            await asyncio.gather(*(work(advance) for _ in range(_concurrency(num_threads))))
        return [states[index] for index in range(len(rows))]

    def _run_rows(
        self,
        rows: list[inspect.BoundArguments],
        start: Callable[[], Execution],
        *,
        concurrency: int,
        progress_bar: bool,
    ) -> Iterator[ProgramState]:
        """Run rows on threads, and yield their states in order. Closing this cancels the rest."""
        running: set[Execution] = set()
        abandoned = threading.Event()

        def work(row: inspect.BoundArguments, advance: Callable[[], None]) -> ProgramState:
            execution = start()
            running.add(execution)
            state = _outside_state(execution)
            if abandoned.is_set():
                state.cancel()
            else:
                self._call_quietly(execution, row)
            state.error()  # This waits for all of its calls.
            running.discard(execution)
            advance()
            return state

        threads = ThreadPoolExecutor(concurrency, "splitserve program")
        with progress.counting("programs", len(rows), shown=progress_bar) as advance:
            try:
                futures = {
                    index: threads.submit(work, rows[index], advance) for index in _run_order(rows)
                }
                for index in range(len(rows)):
                    yield futures.pop(index).result()
            finally:
                abandoned.set()
                threads.shutdown(wait=False, cancel_futures=True)
                for execution in running.copy():
                    _outside_state(execution).cancel()

    def _prepare(
        self, backend: Backend | None, keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Callable[[], Execution]]:
        """Return the keywords that are the program's arguments, and a function that starts a run.

        That function uses the other keywords as the run's options.
        """
        option_names = {*SamplingOptions.__annotations__, *_SESSION_DEFAULTS}
        option_names -= set(self._signature.parameters)
        arguments = {name: value for name, value in keywords.items() if name not in option_names}
        options = {name: value for name, value in keywords.items() if name in option_names}
        return arguments, self._starter(backend, options)

    def _prepare_batch(
        self, batch: Sequence[_Row], backend: Backend | None, options: Mapping[str, Any]
    ) -> tuple[list[inspect.BoundArguments], Callable[[], Execution]]:
        """Check and bind every row, so that a bad one is found before any runs."""
        shared, start = self._prepare(backend, options)
        rows = []
        for index, row in enumerate(batch):
            try:
                if isinstance(row, Mapping):
                    rows.append(self._bind((), {**shared, **row}))
                elif isinstance(row, list | tuple):
                    rows.append(self._bind(row, shared))
                else:
                    raise TypeError("it must be a dict, a list or a tuple of arguments")
            except TypeError as error:
                raise TypeError(f"row {index} of the batch: {error}") from None
        return rows, start

    def _starter(
        self, backend: Backend | None, run_options: Mapping[str, Any]
    ) -> Callable[[], Execution]:
        """Check a run's options, and return a function that starts an execution with them."""
        options = dict(run_options)
        settings = {name: options.pop(name, default) for name, default in _SESSION_DEFAULTS.items()}
        resolved = resolve_backend(backend)
        defaults = _SAMPLING_DEFAULTS | normalize_options(options)

        def start() -> Execution:
            session = Session(num_api_spec_tokens=self._num_api_spec_tokens, **settings)
            return Execution(resolved, session, defaults)

        return start

    def _bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
        """Match arguments to the function's parameters. None stands in for the state."""
        return self._signature.bind(None, *args, **{**self._bound, **keywords})

    def _call(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        """Call the program's function on this thread, and record its value or its error."""
        try:
            state = ProgramState(execution, execution.root)
            value = self.func(state, *bound.args[1:], **bound.kwargs)
            if self._is_async:  # This thread may have a loop of its own, as in a notebook.
                value = _in_new_thread(asyncio.run, value).result()
        except BaseException as error:
            execution.fail(error)
            raise
        execution.note_return(value)

    def _call_quietly(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        with suppress(Exception):  # The state keeps the error.
            self._call(execution, bound)

    async def _finish(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        """Run the program's function from the event loop, and wait for all of its calls."""
        try:
            if self._is_async:
                state = ProgramState(execution, execution.root)
                execution.note_return(await self.func(state, *bound.args[1:], **bound.kwargs))
            else:  # The loop's executor has too few threads for programs that block.
                await asyncio.wrap_future(_in_new_thread(self._call, execution, bound))
            await execution.wait_async(lambda: execution.idle or execution.error)
        except BaseException as error:
            cancelled = SplitserveError("the program was cancelled")
            execution.fail(error if isinstance(error, Exception) else cancelled)
            raise

    async def _finish_quietly(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        with suppress(Exception):  # The state keeps the error.
            await self._finish(execution, bound)


@overload
def function(func: Callable[..., Any], num_api_spec_tokens: int | None = None) -> Function: ...
@overload
def function(*, num_api_spec_tokens: int | None = None) -> Callable[..., Function]: ...
def function(func: Callable[..., Any] | None = None, num_api_spec_tokens: int | None = None) -> Any:
    """Decorate a function, plain or async, as a program. Its first parameter is the state."""
    make = functools.partial(Function, num_api_spec_tokens=num_api_spec_tokens)
    return make(func) if func else make


def _outside_state(execution: Execution) -> ProgramState:
    """Return the state that a run's caller gets, whose reads wait for the function to return."""
    return ProgramState(execution, execution.root, outside=True)


def _forget_task(execution: Execution, task: asyncio.Task[None]) -> None:
    _streaming_tasks.discard(task)
    if task.cancelled():  # A task that is cancelled before it starts cannot clean up itself.
        _outside_state(execution).cancel()


def _run_order(rows: list[inspect.BoundArguments]) -> list[int]:
    return ordering.for_reuse([row.arguments for row in rows])


def _concurrency(num_threads: int | str) -> int:
    if num_threads == "auto":
        return _DEFAULT_CONCURRENCY
    if not isinstance(num_threads, int) or num_threads < 1:
        raise ValueError('num_threads must be "auto" or at least 1')
    return num_threads


def _in_new_thread(function: Callable[..., Any], *args: object) -> Future[Any]:
    """Call a function on a daemon thread.

    An executor's thread would keep an interrupted process from exiting.
    """
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="splitserve program", daemon=True).start()
    return result
