"""`@function`, and the ways to run one."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, overload

from splitserve.errors import SplitserveError
from splitserve.lang import backend as backends
from splitserve.lang import ordering
from splitserve.lang.backend import Backend, Session
from splitserve.lang.execution import Execution
from splitserve.lang.expressions import SamplingOptions, sampling
from splitserve.lang.state import ProgramState
from splitserve.observability import progress

_DEFAULTS = {"max_tokens": 128, "temperature": 1.0}  # SGLang's, whatever the model's are
_SETTINGS: dict[str, Any] = {"retention_seconds": 120.0, "cache_salt": None, "model": None}
_PROGRAMS_AT_ONCE = 64
_Row = Mapping[str, Any] | Sequence[Any]
_streaming: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


class Function:
    """A keyword goes to the program if it has such a parameter, and is otherwise a run's option."""

    def __init__(self, func: Callable[..., Any], num_api_spec_tokens: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func, self._speculated = func, num_api_spec_tokens
        self._signature, self._bound = inspect.signature(func), dict[str, Any]()
        self._is_async = inspect.iscoroutinefunction(func)
        if not self._signature.parameters:
            raise TypeError("a program's first parameter is its state, s")

    def bind(self, **arguments: Any) -> "Function":
        self._signature.bind_partial(None, **arguments)
        bound = Function(self.func, self._speculated)
        bound._bound = self._bound | arguments
        return bound

    def run(
        self, *args: Any, backend: Backend | None = None, stream: bool = False, **keywords: Any
    ) -> ProgramState:
        """Returns when the function has, or with `stream` at once. Calls may still be running."""
        arguments, start = self._prepare(backend, keywords)
        bound = self._bind(args, arguments)
        execution = start()
        if stream:
            threading.Thread(
                target=self._call_quietly, args=(execution, bound), daemon=True
            ).start()
        else:
            self._call(execution, bound)
        return _result(execution)

    __call__ = run

    async def run_async(
        self, *args: Any, backend: Backend | None = None, stream: bool = False, **keywords: Any
    ) -> ProgramState:
        """Returns when every call has ended, or with `stream` at once. It can be cancelled."""
        if stream and not self._is_async:
            return self.run(*args, backend=backend, stream=True, **keywords)
        arguments, start = self._prepare(backend, keywords)
        bound = self._bind(args, arguments)
        execution = start()
        if stream:
            execution.loop_thread = threading.current_thread()
            _streaming.add(task := asyncio.create_task(self._finish_quietly(execution, bound)))
            task.add_done_callback(functools.partial(_forget, execution))
        else:
            await self._finish(execution, bound)
        return _result(execution)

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
        """States in the order of the rows. A row that fails has its error, and stops no other."""
        rows, start = self._prepare_batch(batch_kwargs, backend, options)
        states = self._run_rows(rows, start, _width(num_threads), progress_bar)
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
        rows, start = self._prepare_batch(batch_kwargs, backend, options)
        due, states = iter(_order(rows)), dict[int, ProgramState]()

        async def work(advance: Callable[[], None]) -> None:
            for index in due:
                states[index] = _result(execution := start())
                await self._finish_quietly(execution, rows[index])
                advance()

        with progress.counting("programs", len(rows), shown=progress_bar) as advance:
            await asyncio.gather(*(work(advance) for _ in range(_width(num_threads))))
        return [states[index] for index in range(len(rows))]

    def _run_rows(
        self,
        rows: list[inspect.BoundArguments],
        start: Callable[[], Execution],
        width: int,
        shown: bool,
    ) -> Iterator[ProgramState]:
        running: set[Execution] = set()
        abandoned = threading.Event()

        def work(row: inspect.BoundArguments, advance: Callable[[], None]) -> ProgramState:
            running.add(execution := start())
            if not abandoned.is_set():
                self._call_quietly(execution, row)
            else:
                _result(execution).cancel()
            _result(execution).error()
            running.discard(execution)
            advance()
            return _result(execution)

        threads = ThreadPoolExecutor(width, "splitserve program")
        with progress.counting("programs", len(rows), shown=shown) as advance:
            try:
                states = {at: threads.submit(work, rows[at], advance) for at in _order(rows)}
                for index in range(len(rows)):
                    yield states.pop(index).result()
            finally:
                abandoned.set()
                threads.shutdown(wait=False, cancel_futures=True)
                for execution in running.copy():
                    _result(execution).cancel()

    def _prepare(
        self, backend: Backend | None, keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Callable[[], Execution]]:
        """The program's own arguments, and what starts a run with the others."""
        known = {*SamplingOptions.__annotations__, *_SETTINGS} - set(self._signature.parameters)
        arguments = {name: value for name, value in keywords.items() if name not in known}
        options = {name: value for name, value in keywords.items() if name in known}
        return arguments, self._starter(backend, options)

    def _prepare_batch(
        self, batch: Sequence[_Row], backend: Backend | None, options: Mapping[str, Any]
    ) -> tuple[list[inspect.BoundArguments], Callable[[], Execution]]:
        shared, start = self._prepare(backend, options)
        rows = []
        for index, row in enumerate(batch):
            try:
                if not isinstance(row, Mapping | list | tuple):
                    raise TypeError("it must be a dict, a list or a tuple of arguments")
                args, own = ((), row) if isinstance(row, Mapping) else (row, {})
                rows.append(self._bind(args, {**shared, **own}))
            except TypeError as error:
                raise TypeError(f"row {index} of the batch: {error}") from None
        return rows, start

    def _starter(
        self, backend: Backend | None, given: Mapping[str, Any]
    ) -> Callable[[], Execution]:
        options = dict(given)
        settings = {name: options.pop(name, default) for name, default in _SETTINGS.items()}
        chosen, defaults = backends.chosen(backend), _DEFAULTS | sampling(options)
        return lambda: Execution(
            chosen, Session(speculated_tokens=self._speculated, **settings), defaults
        )

    def _bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
        return self._signature.bind(None, *args, **{**self._bound, **keywords})

    def _call(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        try:
            value = self.func(
                ProgramState(execution, execution.root), *bound.args[1:], **bound.kwargs
            )
            if self._is_async:  # This thread may have a loop of its own, as in a notebook.
                value = _in_new_thread(asyncio.run, value).result()
        except BaseException as error:
            execution.fail(error)
            raise
        execution.note_return(value)

    def _call_quietly(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        with suppress(Exception):  # The state has it.
            self._call(execution, bound)

    async def _finish(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        try:
            if self._is_async:
                state = ProgramState(execution, execution.root)
                execution.note_return(await self.func(state, *bound.args[1:], **bound.kwargs))
            else:  # The loop's own threads are too few for programs that wait.
                await asyncio.wrap_future(_in_new_thread(self._call, execution, bound))
            await execution.wait_async(lambda: execution.idle or execution.error)
        except BaseException as error:
            cancelled = SplitserveError("the program was cancelled")
            execution.fail(error if isinstance(error, Exception) else cancelled)
            raise

    async def _finish_quietly(self, execution: Execution, bound: inspect.BoundArguments) -> None:
        with suppress(Exception):  # The state has it.
            await self._finish(execution, bound)


@overload
def function(func: Callable[..., Any], num_api_spec_tokens: int | None = None) -> Function: ...
@overload
def function(*, num_api_spec_tokens: int | None = None) -> Callable[..., Function]: ...
def function(func: Callable[..., Any] | None = None, num_api_spec_tokens: int | None = None) -> Any:
    """Make a program of a function, or an async one, whose first parameter is the state."""
    make = functools.partial(Function, num_api_spec_tokens=num_api_spec_tokens)
    return make(func) if func else make


def _result(execution: Execution) -> ProgramState:
    return ProgramState(execution, execution.root, outside=True)


def _forget(execution: Execution, task: asyncio.Task[None]) -> None:
    _streaming.discard(task)
    if task.cancelled():  # Before its first step, it runs none of its own code.
        _result(execution).cancel()


def _order(rows: list[inspect.BoundArguments]) -> list[int]:
    return ordering.for_reuse([row.arguments for row in rows])


def _width(num_threads: int | str) -> int:
    if num_threads == "auto":
        return _PROGRAMS_AT_ONCE
    if not isinstance(num_threads, int) or num_threads < 1:
        raise ValueError('num_threads must be "auto" or at least 1')
    return num_threads


def _in_new_thread(function: Callable[..., Any], *args: object) -> Future[Any]:
    """Unlike an executor's thread, it does not keep an interrupted process from exiting."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, name="splitserve program", daemon=True).start()
    return result
