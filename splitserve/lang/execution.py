"""One run of a program. Its branches advance under one lock, and each request has a thread."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from splitserve.common.transcript import Turns
from splitserve.errors import SplitserveError
from splitserve.lang.backend import Backend, Call, Session
from splitserve.lang.branch import Branch, Step

# How long a fork's first calls wait for those of its other branches, unless a value is being read.
_GATHER_SECONDS = 0.05


class Execution:
    def __init__(self, backend: Backend, session: Session, defaults: Mapping[str, Any]) -> None:
        self.backend, self.defaults, self._session = backend, defaults, session
        self.root = Branch()
        self.error: BaseException | None = None
        self.returned = False  # whether the program's function has ended
        self.ret_value: Any = None
        self.loop_thread: threading.Thread | None = None  # if the function is a task of its loop
        self._changed = threading.Condition()
        self._busy: dict[Branch, None] = {}  # those with steps left
        self._wakers: dict[Callable[[], object], bool] = {}  # of those who wait, and if inside
        self._timer: threading.Timer | None = None
        self._rendered: tuple[Turns, str] = (), ""
        backend.begin(session)

    @property
    def idle(self) -> bool:
        return not self._busy

    def submit(self, steps: Iterable[tuple[Branch, Step]]) -> None:
        with self._changed:
            if not self._session.has_work and not self.error:  # A finished state can be added to.
                self._session.has_work = True
                self.backend.begin(self._session)
            for branch, step in steps:
                branch.add(step)
                self._busy[branch] = None
            self._pump()

    def note_return(self, value: Any) -> None:
        with self._changed:
            self.returned, self.ret_value = True, value
            self._pump()

    def fail(self, error: BaseException) -> None:
        """The first error stands, and ends every branch."""
        with self._changed:
            self.error = self.error or error
            self._pump()
        self._session.cancel()

    def wait(self, condition: Callable[[], object], *, inside: bool = False) -> None:
        """Until it holds. If the program fails first, its error is raised.

        While the program's function waits, `inside`, no fork has more calls to gather.
        """
        with self._changed, self._waiting(lambda: None, inside):
            while not self._holds(condition):
                if not (inside or self.returned) and self.loop_thread is threading.current_thread():
                    raise RuntimeError(
                        "this read would block the loop that runs the program: "
                        "await the state first, or use get_async or text_async_iter"
                    )
                self._changed.wait()

    async def wait_async(self, condition: Callable[[], object], *, inside: bool = False) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        with self._waiting(lambda: loop.call_soon_threadsafe(changed.set), inside):
            while not self._holds(condition):
                await changed.wait()
                changed.clear()

    def turns_of(self, branch: Branch) -> Turns:
        with self._changed:
            return branch.turns

    def render(self, turns: Turns) -> str:
        known, text = self._rendered
        if turns != known:
            text = self.backend.render(turns) if len(turns) > 1 else turns[0].text
            self._rendered = turns, text
        return text

    def _holds(self, condition: Callable[[], object]) -> bool:
        with self._changed:
            if condition():
                return True
            if self.error:
                raise self.error
            return False

    @contextlib.contextmanager
    def _waiting(self, wake: Callable[[], object], inside: bool) -> Iterator[None]:
        with self._changed:
            self._wakers[wake] = inside
            if inside:
                self._send_calls(gather=False)
        try:
            yield
        finally:
            with self._changed:
                del self._wakers[wake]

    def _pump(self) -> None:
        while not self.error and sum(branch.advance() for branch in self._busy):
            pass
        self._busy = {branch: None for branch in self._busy if branch.steps}
        self._send_calls(gather=not any(self._wakers.values()) and not self.returned)
        if self._session.has_work and (self.error or (self.returned and self.idle)):
            self._session.has_work = False
            _in_thread(self._close, self.root.turns)
        self._notify()

    def _notify(self) -> None:
        self._changed.notify_all()
        for wake in self._wakers:
            with contextlib.suppress(RuntimeError):  # Its loop has been closed.
                wake()

    def _send_calls(self, *, gather: bool) -> None:
        forks: dict[int, list[Branch]] = {}
        for branch in self._busy:
            if branch.wants_call and not self.error:
                forks.setdefault(id(branch.siblings or branch), []).append(branch)
        for ready in forks.values():
            if gather and len(ready) < sum(bool(each.siblings) for each in ready[0].siblings):
                self._send_soon()
            else:
                self._send(ready)

    def _send(self, branches: list[Branch]) -> None:
        calls = [branch.begin_call() for branch in branches]
        try:
            for batch in self.backend.batches(calls):
                _in_thread(self._run, [branches[at] for at in batch], [calls[at] for at in batch])
        except Exception as error:  # This may be the timer's thread, or a reader's.
            self.fail(error)

    def _send_soon(self) -> None:
        def send() -> None:
            with self._changed:
                self._timer = None
                self._send_calls(gather=False)

        if not self._timer:
            self._timer = threading.Timer(_GATHER_SECONDS, send)
            self._timer.daemon = True
            self._timer.start()

    def _run(self, branches: list[Branch], calls: list[Call]) -> None:
        try:
            unanswered = set(branches)
            for index, event in self.backend.run(calls, self._session):
                with self._changed:
                    if self.error:
                        return
                    branches[index].receive(event)
                    if branches[index].output:
                        self._notify()
                    else:
                        unanswered.remove(branches[index])
                        self._pump()
            if unanswered:
                raise SplitserveError("the back end's reply ended before the call had")
        except BaseException as error:
            self.fail(error)

    def _close(self, turns: Turns) -> None:
        """The text is rendered now, so that it can be read after the back end has gone."""
        with contextlib.suppress(Exception):  # A reader of the text meets it again.
            if not self.error:
                self.render(turns)
        self.backend.end(self._session)


def _in_thread(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, name="splitserve call", daemon=True).start()
