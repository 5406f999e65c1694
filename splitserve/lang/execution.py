"""Runs the branches of a program, and sends their calls to the back end."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from splitserve.common.transcript import Turns
from splitserve.errors import SplitserveError
from splitserve.lang import reasoning
from splitserve.lang.backend import Backend, Call, Session
from splitserve.lang.branch import Branch, Step

# How long a fork's first calls wait for those of its other branches, unless a value is being read.
_GATHER_SECONDS = 0.05


class Execution:
    """One run of a program. Its branches advance under one lock, and each request has a thread."""

    def __init__(self, backend: Backend, session: Session, defaults: Mapping[str, Any]) -> None:
        self.backend = backend
        self.defaults = defaults  # sampling options
        self.image_urls = session.image_urls
        self._session = session
        self.root = Branch()
        self.error: BaseException | None = None
        self.returned = False  # whether the program's function has ended
        self.ret_value: Any = None
        # If the function runs as an asyncio task: the thread of its event loop.
        self.loop_thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._busy_branches: dict[Branch, None] = {}  # an ordered set of those with steps left
        # For each waiter: how to wake it, and whether it is the program's own function.
        self._waiters: dict[Callable[[], object], bool] = {}
        self._timer: threading.Timer | None = None
        self._rendered: tuple[Turns, str] = (), ""  # the latest rendering
        backend.begin(session)

    @property
    def idle(self) -> bool:
        """True if no branch has steps left."""
        return not self._busy_branches

    def submit(self, steps: Iterable[tuple[Branch, Step]]) -> None:
        """Add steps to their branches, and take those that can be taken."""
        with self._changed:
            if not self._session.has_work and not self.error:  # A finished state can be added to.
                self._session.has_work = True
                self.backend.begin(self._session)
            for branch, step in steps:
                branch.add(step)
                self._busy_branches[branch] = None
            self._advance()

    def note_return(self, value: Any) -> None:
        """Record that the program's function has returned."""
        with self._changed:
            self.returned = True
            self.ret_value = value
            self._advance()

    def fail(self, error: BaseException) -> None:
        """End every branch with an error. Only the first error is kept."""
        with self._changed:
            self.error = self.error or error
            self._advance()
        self._session.cancel()

    def wait(self, condition: Callable[[], object], *, inside: bool = False) -> None:
        """Block until a condition holds. If the program fails first, raise its error.

        `inside` says that the waiter is the program's own function. It cannot add calls while it
        waits, so any calls that are being held for the rest of their fork are sent at once.
        """
        with self._changed, self._waiting(lambda: None, inside):
            while not self._holds(condition):
                on_program_loop = self.loop_thread is threading.current_thread()
                if on_program_loop and not inside and not self.returned:
                    raise RuntimeError(
                        "this read would block the loop that runs the program: "
                        "await the state first, or use get_async or text_async_iter"
                    )
                self._changed.wait()

    async def wait_async(self, condition: Callable[[], object], *, inside: bool = False) -> None:
        """Do what `wait` does, without blocking the event loop."""
        loop = asyncio.get_running_loop()
        changed = asyncio.Event()
        with self._waiting(lambda: loop.call_soon_threadsafe(changed.set), inside):
            while not self._holds(condition):
                await changed.wait()
                changed.clear()

    def turns_of(self, branch: Branch) -> Turns:
        """Return a branch's turns so far, without waiting for its steps."""
        with self._changed:
            return branch.turns

    def render(self, turns: Turns) -> str:
        """Return the turns as text, and remember the result."""
        rendered_turns, text = self._rendered
        if turns != rendered_turns:
            text = self.backend.render(turns) if len(turns) > 1 else turns[0].text
            self._rendered = turns, text
        return text

    def _holds(self, condition: Callable[[], object]) -> bool:
        """Test a condition under the lock. If it is false and the program has failed, raise."""
        with self._changed:
            if condition():
                return True
            if self.error:
                raise self.error
            return False

    @contextlib.contextmanager
    def _waiting(self, wake: Callable[[], object], inside: bool) -> Iterator[None]:
        """Have `wake` called at every change for as long as the block runs."""
        with self._changed:
            self._waiters[wake] = inside
            if inside:
                self._send_calls(gather=False)
        try:
            yield
        finally:
            with self._changed:
                del self._waiters[wake]

    def _advance(self) -> None:
        """Take every step that can be taken, send the calls that are due, and wake the waiters."""
        # One branch may reach a mark that another waits for, so repeat until none moves.
        moved = True
        while moved and not self.error:
            moved = False
            for branch in self._busy_branches:
                if branch.advance():
                    moved = True
        self._busy_branches = {branch: None for branch in self._busy_branches if branch.steps}
        function_is_waiting = any(self._waiters.values())
        self._send_calls(gather=not function_is_waiting and not self.returned)
        if self._session.has_work and (self.error or (self.returned and self.idle)):
            self._session.has_work = False
            _in_thread(self._close, self.root.turns)
        self._notify()

    def _notify(self) -> None:
        self._changed.notify_all()
        for wake in self._waiters:
            with contextlib.suppress(RuntimeError):  # Its loop has been closed.
                wake()

    def _send_calls(self, *, gather: bool) -> None:
        """Send the calls that are ready.

        With `gather`, a fork's first calls are held briefly until all of its branches have one, so
        that they can go in one request.
        """
        ready_by_fork: dict[int, list[Branch]] = {}
        for branch in self._busy_branches:
            if branch.wants_call and not self.error:
                ready_by_fork.setdefault(id(branch.siblings or branch), []).append(branch)
        for ready in ready_by_fork.values():
            num_unsent = sum(bool(sibling.siblings) for sibling in ready[0].siblings)
            if gather and len(ready) < num_unsent:
                self._send_soon()
            else:
                self._send(ready)

    def _send(self, branches: list[Branch]) -> None:
        calls = [branch.begin_call() for branch in branches]
        try:
            for batch in self.backend.batches(calls):
                batch_branches = [branches[index] for index in batch]
                batch_calls = [calls[index] for index in batch]
                _in_thread(self._run, batch_branches, batch_calls)
        except Exception as error:  # On the timer's thread, or a reader's, raising would lose it.
            self.fail(error)

    def _send_soon(self) -> None:
        """Start a timer that sends the held calls, even if the rest of their fork is not ready."""

        def send() -> None:
            with self._changed:
                self._timer = None
                self._send_calls(gather=False)

        if not self._timer:
            self._timer = threading.Timer(_GATHER_SECONDS, send)
            self._timer.daemon = True
            self._timer.start()

    def _run(self, branches: list[Branch], calls: list[Call]) -> None:
        """Run one batch of calls, on a thread of its own, and give the events to their branches."""
        try:
            unanswered = set(branches)
            for index, event in self.backend.run(calls, self._session):
                event = reasoning.separate(event, calls[index], self.backend)
                with self._changed:
                    if self.error:
                        return
                    branches[index].receive(event)
                    if branches[index].output:
                        self._notify()
                    else:
                        unanswered.remove(branches[index])
                        self._advance()
            if unanswered:
                raise SplitserveError("the back end's reply ended before the call had")
        except BaseException as error:
            self.fail(error)

    def _close(self, turns: Turns) -> None:
        """Tell the back end that the run has ended.

        The text is rendered first, so that it can still be read after the back end has been closed.
        """
        with contextlib.suppress(Exception):  # Whoever reads the text gets the error then.
            if not self.error:
                self.render(turns)
        self.backend.end(self._session)


def _in_thread(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, name="splitserve call", daemon=True).start()
