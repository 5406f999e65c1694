"""The `s` that a program's function gets, and the states that a run gives back."""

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
from splitserve.lang.expressions import Expr, Gen, Part, Role, RoleEdge
from splitserve.lang.streams import TextReader, VariableReader


class ProgramState:
    """Adding to it never waits. Reading waits for what is read, or raises the program's error."""

    def __init__(self, execution: Execution, branch: Branch, *, outside: bool = False) -> None:
        """Whoever is `outside` the program's function waits for it too, as it may add more."""
        self._execution, self._branch, self._outside = execution, branch, outside
        self._wait = partial(execution.wait, inside=not outside)
        self._wait_async = partial(execution.wait_async, inside=not outside)

    def __iadd__(self, addition: Expr | str) -> Self:
        self._add(*map(self._step, expressions.parts_of(addition)))
        return self

    def system(self, content: Expr | str | None = None) -> Any:
        return self._in_role(expressions.system, content)

    def user(self, content: Expr | str | None = None) -> Any:
        return self._in_role(expressions.user, content)

    def assistant(self, content: Expr | str | None = None) -> Any:
        return self._in_role(expressions.assistant, content)

    @contextlib.contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """What is added within becomes a variable."""
        start = self._mark()
        yield

        def capture(context: Context) -> Context:
            added = transcript.after(start.context.turns, context.turns)
            return context.with_values({name: "".join(turn.text for turn in added)}, {})

        self._add(Change(capture, [name]))

    def set_var(self, name: str, value: Any) -> None:
        self._add(Change(lambda context: context.with_values({name: value}, {}), [name]))

    def fork(self, size: int = 1) -> "ProgramStateGroup":
        """Copies that go on side by side. Their first calls travel as one request."""
        if size < 0:
            raise ValueError("fork: size must not be negative")
        parent, start = self._branch, self._mark()
        children = [Branch(parent.new_place(), parent.role) for _ in range(size)]
        for child in children:
            child.siblings = children
        inherit = Change(lambda _: start.context, tuple(parent.names), [start])
        self._execution.submit((child, inherit) for child in children)
        states = [ProgramState(self._execution, child) for child in children]
        return ProgramStateGroup(self, states, start)

    @contextlib.contextmanager
    def copy(self) -> Iterator["ProgramState"]:
        group = self.fork()
        yield group[0]
        group.join()

    def get_var(self, name: str) -> Any:
        self._wait(partial(self._has_set, name))
        try:
            return self._branch.context.variables[name]
        except KeyError:
            known = sorted(self._branch.names, key=str)
            raise KeyError(f"the program has no variable {name!r}, only {known}") from None

    async def get_async(self, name: str) -> Any:
        await self._wait_async(partial(self._has_set, name))
        return self.get_var(name)

    def get_meta_info(self, name: str) -> Any:
        """None for a variable that no call has set."""
        self.get_var(name)
        return self._branch.context.metas.get(name)

    def text(self) -> str:
        self.sync()
        return self._execution.render(self._branch.context.turns)

    def messages(self) -> list[dict[str, str]]:
        """Of the roles that have ended."""
        self.sync()
        closed = transcript.messages(self._branch.context.turns[:-1])
        return [each | {"content": each["content"].lstrip()} for each in closed]

    @property
    def ret_value(self) -> Any:
        self.sync()
        return self._execution.ret_value

    def sync(self) -> None:
        self._wait(self._is_done)

    def error(self) -> BaseException | None:
        """Waits for every branch, and raises nothing."""
        execution = self._execution
        self._wait(lambda: execution.error or (self._is_done() and execution.idle))
        return execution.error

    def cancel(self) -> None:
        self._execution.fail(SplitserveError("the program was cancelled"))

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text as it is written, or what the first call that sets a variable writes."""
        reader = self._reader(var_name)
        while not reader.ended:
            self._wait(reader.has_news)
            if text := reader.take():
                yield text

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """With `return_meta_data`, a variable's pieces come with its meta info so far."""
        reader = self._reader(var_name)
        while not reader.ended:
            await self._wait_async(reader.has_news)
            if text := await asyncio.to_thread(reader.take):  # A new role is a request.
                yield (text, reader.meta()) if return_meta_data else text

    __getitem__, __setitem__ = get_var, set_var
    __iter__ = None  # Or Python would iterate by reading the variables 0, 1, 2.

    def __contains__(self, name: str) -> bool:
        if self._outside:
            self._wait(lambda: self._execution.returned)
        return name in self._branch.names

    def __await__(self) -> Generator[Any, None, Self]:
        """After it, no read waits."""
        yield from self._wait_async(self._is_done).__await__()
        return self

    def __repr__(self) -> str:
        text = "".join(turn.text for turn in self._execution.turns_of(self._branch))
        return f"ProgramState({text!r})"

    def _step(self, part: Part) -> Step:
        branch = self._branch
        if isinstance(part, str):
            return Change(lambda context: context.with_text(part))
        if isinstance(part, RoleEdge):
            if branch.role != ("" if part.begins else part.role):
                now = f"the {branch.role} role is open" if branch.role else "no role is open"
                raise ValueError(f"{part.role} cannot {'begin' if part.begins else 'end'}: {now}")
            role = branch.role = part.role if part.begins else ""
            return Change(lambda context: context.with_turn(role))
        defaults = self._execution.defaults
        return branch.with_defaults(part, defaults) if isinstance(part, Gen) else part

    def _add(self, *steps: Step) -> None:
        self._execution.submit((self._branch, step) for step in steps)

    def _mark(self) -> Mark:
        mark = Mark()
        self._add(Change(mark.reach))
        return mark

    def _in_role(self, role: Role, content: Expr | str | None) -> Any:
        """Without content it is a context. With it, adding the result adds nothing more."""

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
        return self._execution.returned or not self._outside

    def _has_set(self, name: str) -> bool:
        """After an error, only what was set before it can be read."""
        branch, failed = self._branch, self._execution.error
        if failed:
            return name in branch.context.variables and not branch.unset[name]
        return self._has_all_steps() and not branch.unset[name]

    def _is_done(self) -> bool:
        return self._has_all_steps() and not self._branch.steps and not self._execution.error

    def _reader(self, name: str | None) -> TextReader | VariableReader:
        if name is None:
            return TextReader(self._execution, self._branch, self._is_done)
        return VariableReader(self._branch, name, partial(self._has_set, name), self.get_var)


class ProgramStateGroup(Sequence[ProgramState]):
    """The branches of a fork."""

    def __init__(self, parent: ProgramState, states: list[ProgramState], start: Mark) -> None:
        self._parent, self.states, self._start = parent, states, start

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> Any:
        return self.states[index]

    def __setitem__(self, index: int, state: ProgramState) -> None:
        """What `group[index] += ...` ends with."""
        if state is not self.states[index]:
            raise ValueError("a fork's branch cannot be replaced")

    def __iadd__(self, addition: Expr | str | Sequence[Any] | Callable[[int], Any]) -> Self:
        """The same for all, one of a list for each, or a function of the branch's index."""
        additions: Iterable[Any] = [addition] * len(self)
        if callable(addition):
            additions = map(addition, range(len(self)))
        elif isinstance(addition, list | tuple):
            additions = addition
            if len(addition) != len(self):
                raise ValueError(f"the list has {len(addition)} items for {len(self)} branches")
        steps = [
            (state._branch, state._step(part))
            for state, own in list(zip(self.states, additions, strict=True))
            for part in expressions.parts_of(own)
        ]
        self._parent._execution.submit(steps)  # At once, so that no call leaves before the others.
        return self

    def join(self, mode: str = "gather_variable") -> None:
        """The parent gets a list for each new variable, or the text of each branch in turn."""
        parent, branches = self._parent._branch, [state._branch for state in self.states]
        if mode not in ("gather_variable", "concate_and_append"):
            raise ValueError("join: mode must be gather_variable or concate_and_append")
        if mode == "concate_and_append" and any(each.role != parent.role for each in branches):
            raise ValueError("join: a branch is not in the role that its parent is in")
        ends = [Mark() for _ in branches]
        marks = (Change(end.reach) for end in ends)
        self._parent._execution.submit(zip(branches, marks, strict=True))
        if mode == "gather_variable":
            names = {name for branch in branches for name in branch.names} - parent.names
            self._parent._add(Change(partial(_gather, names, ends), names, ends))
        else:
            self._parent._add(Change(partial(_concatenate, self._start, ends), (), ends))


def _gather(names: set[str], ends: list[Mark], context: Context) -> Context:
    def lists(tables: list[Any]) -> dict[str, list[Any]]:
        return {name: [table[name] for table in tables if name in table] for name in names}

    variables, metas = [e.context.variables for e in ends], [e.context.metas for e in ends]
    return context.with_values(lists(variables), lists(metas))


def _concatenate(start: Mark, ends: list[Mark], context: Context) -> Context:
    turns = context.turns
    for end in ends:
        turns = transcript.joined(turns, transcript.after(start.context.turns, end.context.turns))
    # The first branch's tokens begin the new text, and are in the cache.
    return replace(context, turns=turns, memory=ends[0].context.memory if ends else context.memory)
