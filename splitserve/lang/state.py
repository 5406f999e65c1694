"""A program's state: the `s` that its function gets, and what a run returns."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from splitserve.common import transcript
from splitserve.errors import SplitserveError
from splitserve.lang import expressions
from splitserve.lang.branch import Branch, Change, Context, Mark, Step
from splitserve.lang.execution import Execution
from splitserve.lang.expressions import Expr, Gen, Part, Picture, Role, RoleEdge
from splitserve.lang.streams import TextReader, VariableReader


class ProgramState:
    """The text and the variables of one branch of a program.

    Adding to it never waits. Reading waits for what is read, or raises the program's error.
    """

    def __init__(self, execution: Execution, branch: Branch, *, outside: bool = False) -> None:
        """Wrap a branch.

        A reader `outside` the program's function also waits for that function to return, because
        it may add more steps.
        """
        self._execution = execution
        self._branch = branch
        self._outside = outside
        self._wait = partial(execution.wait, inside=not outside)
        self._wait_async = partial(execution.wait_async, inside=not outside)

    def __iadd__(self, addition: Expr | str) -> Self:
        self._add(*map(self._to_step, expressions.parts_of(addition)))
        return self

    def system(self, content: Expr | str | None = None) -> Any:
        """Add a system message, or without content return a context manager for one."""
        return self._in_role(expressions.system, content)

    def user(self, content: Expr | str | None = None) -> Any:
        """Add a user message, or without content return a context manager for one."""
        return self._in_role(expressions.user, content)

    def assistant(self, content: Expr | str | None = None) -> Any:
        """Add an assistant message, or without content return a context manager for one."""
        return self._in_role(expressions.assistant, content)

    @contextlib.contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Store the text that the block adds in a variable."""
        start = self._mark()
        yield

        def capture(context: Context) -> Context:
            added = transcript.suffix_after(start.context.turns, context.turns)
            return context.with_values({name: "".join(turn.text for turn in added)}, {})

        self._add(Change(capture, sets=[name]))

    def set_var(self, name: str, value: Any) -> None:
        """Set a variable, once the steps before this one have been taken."""
        self._add(Change(lambda context: context.with_values({name: value}, {}), sets=[name]))

    def fork(self, size: int = 1) -> "ProgramStateGroup":
        """Make copies of the state that run side by side. Their first calls are one request."""
        if size < 0:
            raise ValueError("fork: size must not be negative")
        parent = self._branch
        start = self._mark()
        children = [Branch(parent.new_child_path(), parent.role) for _ in range(size)]
        for child in children:
            child.siblings = children
        inherit = Change(lambda _: start.context, sets=tuple(parent.variable_names), after=[start])
        self._execution.submit((child, inherit) for child in children)
        states = [ProgramState(self._execution, child) for child in children]
        return ProgramStateGroup(self, states, start)

    @contextlib.contextmanager
    def copy(self) -> Iterator["ProgramState"]:
        """Fork one branch for the block, and join it at the end."""
        group = self.fork()
        yield group[0]
        group.join()

    def get_var(self, name: str) -> Any:
        """Wait for a variable, and return it."""
        self._wait(partial(self._has_set, name))
        try:
            return self._branch.context.variables[name]
        except KeyError:
            known = sorted(self._branch.variable_names, key=str)
            raise KeyError(f"the program has no variable {name!r}, only {known}") from None

    async def get_async(self, name: str) -> Any:
        """Await a variable, and return it."""
        await self._wait_async(partial(self._has_set, name))
        return self.get_var(name)

    def get_meta_info(self, name: str) -> Any:
        """Return the token counts, logprobs and trace of the call that set a variable, or None."""
        self.get_var(name)
        return self._branch.context.meta_infos.get(name)

    def text(self) -> str:
        """Wait for the branch, and return all of its text as the model sees it."""
        self.sync()
        return self._execution.render(self._branch.context.turns)

    def messages(self) -> list[dict[str, str]]:
        """Wait for the branch, and return the chat messages that have ended."""
        self.sync()
        closed = transcript.messages(self._branch.context.turns[:-1])
        return [message | {"content": message["content"].lstrip()} for message in closed]

    @property
    def ret_value(self) -> Any:
        """The value that the program's function returned."""
        self.sync()
        return self._execution.ret_value

    def sync(self) -> None:
        """Wait until the branch has taken all of its steps."""
        self._wait(self._is_done)

    def error(self) -> BaseException | None:
        """Wait for every branch, and return the program's error or None. This raises nothing."""
        execution = self._execution
        self._wait(lambda: execution.error or (self._is_done() and execution.idle))
        return execution.error

    def cancel(self) -> None:
        """Stop every branch of the program."""
        self._execution.fail(SplitserveError("the program was cancelled"))

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """Yield the branch's text as it is written.

        With `var_name`, yield only the text of the first call that sets that variable.
        """
        reader = self._reader(var_name)
        while not reader.ended:
            self._wait(reader.has_news)
            if text := reader.take():
                yield text

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """Stream as `text_iter` does. With `return_meta_data`, yield the meta info so far too."""
        reader = self._reader(var_name)
        while not reader.ended:
            await self._wait_async(reader.has_news)
            if text := await asyncio.to_thread(reader.take):  # Rendering a role is a request.
                yield (text, reader.meta_info()) if return_meta_data else text

    __getitem__ = get_var
    __setitem__ = set_var
    __iter__ = None  # Or Python would iterate by reading the variables 0, 1, 2.

    def __contains__(self, name: str) -> bool:
        if self._outside:
            self._wait(lambda: self._execution.returned)
        return name in self._branch.variable_names

    def __await__(self) -> Generator[Any, None, Self]:
        """Await the branch's steps, after which no read blocks."""
        yield from self._wait_async(self._is_done).__await__()
        return self

    def __repr__(self) -> str:
        text = "".join(turn.text for turn in self._execution.turns_of(self._branch))
        return f"ProgramState({text!r})"

    def _to_step(self, part: Part) -> Step:
        if isinstance(part, str):
            return Change(lambda context: context.with_text(part))
        if isinstance(part, Picture):
            self._execution.image_urls[part.mark] = part.url
            return self._to_step(part.mark)
        if isinstance(part, RoleEdge):
            return self._to_role_change(part)
        if isinstance(part, Gen):
            return self._branch.with_defaults(part, self._execution.defaults)
        return part

    def _to_role_change(self, edge: RoleEdge) -> Change:
        """Return the step that opens or closes a message.

        Raise ValueError if it would open one inside another, or close one that is not open.
        """
        open_role = self._branch.role
        required_role = "" if edge.begins else edge.role
        if open_role != required_role:
            verb = "begin" if edge.begins else "end"
            reason = f"the {open_role} role is open" if open_role else "no role is open"
            raise ValueError(f"{edge.role} cannot {verb}: {reason}")
        new_role = edge.role if edge.begins else ""
        self._branch.role = new_role
        return Change(lambda context: context.with_turn(new_role))

    def _add(self, *steps: Step) -> None:
        self._execution.submit((self._branch, step) for step in steps)

    def _mark(self) -> Mark:
        """Add a mark at the end of the branch's steps."""
        mark = Mark()
        self._add(Change(mark.reach))
        return mark

    def _in_role(self, role: Role, content: Expr | str | None) -> Any:
        """Add a message, or without content return a context manager that opens and closes one.

        After adding, this returns an empty expression, so that `s += s.user(...)` adds only once.
        """

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            self.__iadd__(role.begin())
            yield
            self.__iadd__(role.end())

        if content is None:
            return scope()
        self.__iadd__(role(content))
        return Expr()

    def _has_all_steps(self) -> bool:
        """Return whether every step that a read must wait for has been queued.

        Outside the program's function, that is so only once the function has returned.
        """
        return self._execution.returned or not self._outside

    def _has_set(self, name: str) -> bool:
        """Return whether a read of this variable can stop waiting.

        If the program has failed, that is so only if the variable already has its final value.
        """
        branch = self._branch
        if self._execution.error:
            return name in branch.context.variables and not branch.pending_writes[name]
        return self._has_all_steps() and not branch.pending_writes[name]

    def _is_done(self) -> bool:
        return self._has_all_steps() and not self._branch.steps and not self._execution.error

    def _reader(self, name: str | None) -> TextReader | VariableReader:
        if name is None:
            return TextReader(self._execution, self._branch, self._is_done)
        return VariableReader(
            self._branch, name, is_set=partial(self._has_set, name), read=self.get_var
        )


class ProgramStateGroup(Sequence[ProgramState]):
    """The states of a fork's branches."""

    def __init__(self, parent: ProgramState, states: list[ProgramState], start: Mark) -> None:
        self._parent = parent
        self.states = states
        self._start = start

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> Any:
        return self.states[index]

    def __setitem__(self, index: int, state: ProgramState) -> None:
        """Accept the assignment that `group[index] += ...` ends with, and no other."""
        if state is not self.states[index]:
            raise ValueError("a fork's branch cannot be replaced")

    def __iadd__(self, addition: Expr | str | Sequence[Any] | Callable[[int], Any]) -> Self:
        """Add an expression to each branch.

        `addition` is one expression for all, a list with one for each branch, or a function that
        takes a branch's index and returns its expression.
        """
        additions: Iterable[Any] = [addition] * len(self)
        if callable(addition):
            additions = map(addition, range(len(self)))
        elif isinstance(addition, list | tuple):
            additions = addition
            if len(addition) != len(self):
                raise ValueError(f"the list has {len(addition)} items for {len(self)} branches")
        pairs = list(zip(self.states, additions, strict=True))
        steps = [
            (state._branch, state._to_step(part))
            for state, expression in pairs
            for part in expressions.parts_of(expression)
        ]
        # All are submitted at once, so that no call is sent before the others.
        self._parent._execution.submit(steps)
        return self

    def join(self, mode: str = "gather_variable") -> None:
        """Bring the branches' results into the parent.

        With the mode `gather_variable`, each variable that is new in the branches becomes a list of
        their values in the parent. With `concate_and_append`, the text that each branch has added
        is appended to the parent's, in order.
        """
        parent = self._parent._branch
        branches = [state._branch for state in self.states]
        if mode not in ("gather_variable", "concate_and_append"):
            raise ValueError("join: mode must be gather_variable or concate_and_append")
        roles_differ = any(branch.role != parent.role for branch in branches)
        if mode == "concate_and_append" and roles_differ:
            raise ValueError("join: a branch is not in the role that its parent is in")
        ends = [Mark() for _ in branches]
        marks = (Change(end.reach) for end in ends)
        self._parent._execution.submit(zip(branches, marks, strict=True))
        if mode == "gather_variable":
            names = {
                name for branch in branches for name in branch.variable_names
            } - parent.variable_names
            self._parent._add(Change(partial(_gather, names, ends), sets=names, after=ends))
        else:
            self._parent._add(Change(partial(_concatenate, self._start, ends), after=ends))


def _gather(names: set[str], ends: list[Mark], context: Context) -> Context:
    """Set each variable to the list of its values in the branches that have it."""

    def lists(tables: list[Any]) -> dict[str, list[Any]]:
        return {name: [table[name] for table in tables if name in table] for name in names}

    variables = [end.context.variables for end in ends]
    meta_infos = [end.context.meta_infos for end in ends]
    return context.with_values(lists(variables), lists(meta_infos))


def _concatenate(start: Mark, ends: list[Mark], context: Context) -> Context:
    """Add the text that each branch has added since the fork."""
    turns = context.turns
    for end in ends:
        turns = transcript.joined(
            turns, transcript.suffix_after(start.context.turns, end.context.turns)
        )
    # The first branch's tokens begin the new text, and are in the cache.
    memory = ends[0].context.memory if ends else context.memory
    return replace(context, turns=turns, memory=memory)
