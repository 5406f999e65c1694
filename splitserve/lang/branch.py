"""One line of a program: what it has so far, and the steps that it has yet to take."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from splitserve.common import transcript
from splitserve.common.transcript import Turn, Turns
from splitserve.lang.backend import Call, Progress, Result
from splitserve.lang.expressions import Gen, Select


@dataclass(frozen=True)
class Context:
    """It never changes, so a fork shares it."""

    turns: Turns = transcript.EMPTY
    variables: Mapping[str, Any] = field(default_factory=dict)
    metas: Mapping[str, Any] = field(default_factory=dict)
    memory: Any = None

    def with_text(self, text: str) -> "Context":
        return replace(self, turns=transcript.with_text(self.turns, text))

    def with_turn(self, role: str) -> "Context":
        return replace(self, turns=(*self.turns, Turn(role, "")))

    def with_values(self, variables: Mapping[str, Any], metas: Mapping[str, Any]) -> "Context":
        return replace(
            self, variables={**self.variables, **variables}, metas={**self.metas, **metas}
        )


class Mark:
    """A branch's context at some step, once it has got there. Other branches can wait for it."""

    def __init__(self) -> None:
        self.reached, self.context = False, Context()

    def reach(self, context: Context) -> Context:
        self.reached, self.context = True, context
        return context


@dataclass(frozen=True)
class Change:
    """A step that needs no model."""

    apply: Callable[[Context], Context]
    names: Iterable[str] = ()  # of the variables that it sets
    after: Iterable[Mark] = ()


Step: TypeAlias = Change | Gen | Select


@dataclass
class Output:
    """Of one call, so far."""

    text: str = ""
    meta: Callable[[], dict[str, Any]] = dict
    done: bool = False


class Branch:
    def __init__(self, path: str = "", role: str = "") -> None:
        self.context = Context()
        self.steps: deque[Step] = deque()
        self.output: Output | None = None  # while its first step is a call that has been sent
        self.first_outputs: dict[str, Output] = {}
        self.unset: Counter[str] = Counter()  # variables, by the steps that have yet to set them
        self.siblings: list[Branch] = []  # of its fork, until its first call has been sent
        # These two are as of its last step, which may be far ahead of its context.
        self.role, self.names = role, set[str]()
        self._path, self._places = path, 0

    @property
    def turns(self) -> Turns:
        """With the text that is being generated."""
        return transcript.with_text(self.context.turns, self.output.text if self.output else "")

    @property
    def wants_call(self) -> bool:
        return bool(self.steps) and not self.output and not isinstance(self.steps[0], Change)

    def new_place(self) -> str:
        """A name for a call or a child, which is the same in every run of the program."""
        self._places += 1
        return f"{self._path}/{self._places}"

    def with_defaults(self, step: Gen, defaults: Mapping[str, Any]) -> Gen:
        """Under a run's seed each call has its own, or a fork's branches would all be alike."""
        options = dict(defaults)
        if "seed" in options:
            digest = hashlib.sha256(f"{options['seed']}{self.new_place()}".encode()).digest()
            options["seed"] = int.from_bytes(digest[:7])
        return replace(step, options=options | dict(step.options))

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.unset.update(_names(step))
        self.names.update(_names(step))

    def advance(self) -> bool:
        """Take the steps that wait for nothing. Returns whether there were any."""
        before = len(self.steps)
        while self.steps and isinstance(step := self.steps[0], Change):
            if not all(mark.reached for mark in step.after):
                break
            self._finish_step(step.apply(self.context))
        return len(self.steps) < before

    def begin_call(self) -> Call:
        step = self.steps[0]
        assert not isinstance(step, Change)
        call = Call(self.context.turns, step, self.context.memory, bool(self.siblings))
        self.output, self.siblings = Output(), []
        if step.name is not None:
            self.first_outputs.setdefault(step.name, self.output)
        return call

    def receive(self, event: Progress | Result) -> None:
        output = self.output
        assert output
        if isinstance(event, Progress):
            output.text, output.meta = output.text + event.text, event.meta
            return
        output.text, output.meta, output.done = event.values[0], event.metas[0].copy, True
        context = replace(self.context.with_text(output.text), memory=event.memory)
        for name in _names(self.steps[0]):
            several = len(event.values) > 1
            value, meta = (event.values, event.metas) if several else (output.text, output.meta())
            context = context.with_values({name: value}, {name: meta})
        self.output = None
        self._finish_step(context)

    def _finish_step(self, context: Context) -> None:
        self.context = context
        self.unset.subtract(_names(self.steps.popleft()))


def _names(step: Step) -> Iterable[str]:
    if isinstance(step, Change):
        return step.names
    return () if step.name is None else (step.name,)
